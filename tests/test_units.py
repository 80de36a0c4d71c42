"""The units of time and of angles."""

import numpy as np
import pandas as pd
import pytest

import torchkrl
from torchkrl import Log

QUIET = {"progress": False, "figures": False}


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (pd.date_range("2024-05-01", periods=60, freq="2s"), "s"),
        (pd.date_range("2024-05-01", periods=60, freq="2s").strftime("%H:%M:%S"), "s"),
        (2 * np.arange(60), "units of 't'"),
    ],
    ids=["dates", "clock", "numbers"],
)
def test_the_summary_names_the_unit_of_time_only_where_the_log_shows_it(
    times, unit, hurry, tmp_path
):
    hurry()
    u = np.random.default_rng(0).uniform(size=60)
    pd.DataFrame({"t": times, "y": np.roll(u, 1), "u": u}).to_csv(tmp_path / "log.csv")
    log = Log(path=tmp_path / "log.csv", state="y", action="u", time="t")
    summary = torchkrl.identify(log, memory=0, **QUIET).summary
    assert (summary["sample_time"], summary["time_unit"]) == (2, unit)
