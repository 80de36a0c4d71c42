from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matplotlib.image import imread

from torchkrl.cli import reproduce
from torchkrl.reproduce.claims import at_most, exceeds

TINY = {"loth2007": ["train.episodes=2"], "rasmussen2003": ["learner.iterations=2"]}


def test_a_verdict_follows_the_confidence_interval():
    values = np.array([1.0, 2, 3])  # The mean's 95% interval is 2 +- 2.48.
    verdicts = [at_most("", "", values, limit).verdict for limit in (4.6, 4.4, -0.4, -0.6)]
    assert [verdict[:3] for verdict in verdicts] == ["rep", "NOT", "NOT", "DOE"]
    assert exceeds("", "", values + 0.01, values).verdict == "reproduces"


@pytest.mark.parametrize("tiny", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("paper", "figures"), [("loth2007", 5), ("rasmussen2003", 3)])
def test_quick_mode_draws_the_figures_and_tests_the_claims(
    paper, figures, tiny, cli, hurry, tmp_path, monkeypatch
):
    if tiny:
        hurry()
        overrides = ["replicas=2", *TINY[paper]]
        monkeypatch.setattr(f"torchkrl.reproduce.{paper}.quick", lambda name: overrides)
        monkeypatch.setattr(reproduce, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    status, output = cli("reproduce", paper, "--quick", "--out", "paper")
    assert status == 0
    assert (tmp_path / "paper/claims.txt").read_text().strip() in output
    assert output.count("+-") >= 10
    assert "nan" not in output
    images = [imread(path) for path in (tmp_path / "paper/figures").iterdir()]
    assert len(images) == figures
    assert all(image.std() > 0.05 for image in images)
