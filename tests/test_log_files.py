"""From a file, as people save it, to transitions."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import torch

from torchkrl import InputError, Log
from torchkrl.envs.log import table

NAMES = ["time", "angle", "speed", "torque", "reward"]
VALUES = np.random.default_rng(0).uniform(-3, 3, (30, 5)).round(4)
VALUES[:, 0] = np.arange(30) / 4
ROWS = [NAMES, *([repr(value) for value in row] for row in VALUES.tolist())]
COLUMNS = {"state": ["angle", "speed"], "action": "torque", "reward": "reward", "time": "time"}


def text(rows=ROWS, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def with_cell(row, name, cell):
    """`row` counts as a spreadsheet does, from 1 at the header."""
    rows = [list(line) for line in ROWS]
    rows[row - 1][NAMES.index(name)] = cell
    return text(rows)


def dated(form, start=datetime(2026, 3, 14, 23, 59, 57), step=0.25):
    times = [(start + timedelta(seconds=step * i)).strftime(form) for i in range(30)]
    return text([NAMES, *([time, *row[1:]] for time, row in zip(times, ROWS[1:], strict=True))])


@pytest.fixture
def read(tmp_path):
    def call(*contents, **settings):
        paths = [tmp_path / f"log{i}.csv" for i in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Log(path=paths, **COLUMNS | settings).recorded[0]

    return call


SAVED = {
    "clean": text(),
    "semicolons and decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{c}"' for c in row] for row in ROWS]).replace(".", ","),
    "tabs": text(separator="\t"),
    "byte-order mark and CRLF": "\ufeff" + text(end="\r\n"),
    "a title": 'Rig 4, "angle and speed"\n\n' + text(),
    "units": text([NAMES, ["s", "rad", "1/s", "N m", "-"], *ROWS[1:]]),
    "blank rows": text([*ROWS[:9], [], [""] * 5, *ROWS[9:], []]),
    "spaces and case": text([[f" {name.upper()} " for name in NAMES], *ROWS[1:]], ", "),
    "extra columns": text([['"a, b"', *row[::-1], ""] for row in ROWS]),
    "ISO dates": dated("%Y-%m-%dT%H:%M:%S.%f"),
    "day-first dates": dated("%d.%m.%Y %H:%M:%S.%f"),
    "clock times": dated("%H:%M:%S.%f", datetime(2026, 1, 1, 9, 59, 58)),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(read, form):
    data = read(SAVED[form])
    steps = torch.column_stack([data.states, data.actions, data.rewards, data.next_states])
    np.testing.assert_array_equal(steps, np.hstack([VALUES[:-1, 1:], VALUES[1:, 1:3]]))


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (text().replace("speed", "sped"), {}, "log0.csv, row 1: .* no column 'speed'.*'sped'"),
        (with_cell(7, "torque", "n/c"), {}, "log0.csv, row 7, column 'torque': 'n/c'"),
        ("Title\n\n" + with_cell(7, "speed", "inf"), {}, "row 9, column 'speed'"),
        (with_cell(9, "time", "0.1"), {}, "log0.csv, row 9.*time runs backwards"),
        (with_cell(1, "reward", "Angle"), {"reward": "ANGLE"}, "2 columns are named"),
        (text().replace(".", ","), {}, "commas are both separator and decimal mark"),
        ("time;angle;speed;torque;reward\n" + "1;1,234;2;3;4\n" * 20, {}, "env.decimal=point"),
        (dated("%d/%m/%Y %H:%M:%S", datetime(2026, 2, 1, 23, 59, 50), 1), {}, "env.time_format"),
        (text().encode("utf-16"), {}, "env.encoding"),
        ("", {}, "is empty"),
        (text([NAMES, *([*row[:4], ""] for row in ROWS[1:])]), {}, "'reward' is empty in every"),
        (text(ROWS[:1]), {}, "no rows"),
        (text(ROWS[:5]), {}, "gives 3 transitions"),
        (text(), {"dt": 0.01}, "Set env.dt to 0.25 or more"),
        (text(), {"angles": ["torque"]}, "env.angles"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_is_named_with_its_place_or_remedy(read, content, settings, message):
    with pytest.raises(InputError, match=message):
        read(content, **settings)


def test_empty_cells_are_counted_aloud_and_not_paired_across(read, caplog):
    data = read(with_cell(12, "speed", ""), time=None)
    assert "1 of 30 rows have empty cells" in caplog.text
    np.testing.assert_array_equal(data.states, np.delete(VALUES[:-1, 1:3], [9, 10], 0))
    np.testing.assert_array_equal(data.next_states, np.delete(VALUES[1:, 1:3], [9, 10], 0))


def test_nothing_is_paired_across_a_gap_an_episode_an_ending_or_a_file(read):
    def row(i):
        time = i + 50 * (i >= 20)
        return [*map(str, (time, i, 0, i % 3, 1)), "ab"[i >= 10], str(i == 24)]

    content = text([[*NAMES, "run", "done"], *map(row, range(30))])
    data = read(content, content, episode="run", terminal="done")
    starts = [i for i in range(29) if i not in (9, 19)]
    assert data.states[:, 0].tolist() == starts * 2
    assert data.next_states[:, 0].tolist() == [i + (i != 24) for i in starts] * 2
    assert data.states[data.terminated, 0].tolist() == [24, 24]
    assert data.states[~data.continues, 0].tolist() == [8, 18, 24, 28] * 2


def test_resampling_interpolates_states_round_the_circle_and_averages_actions(read):
    times = np.arange(100) * 0.02
    angle = np.angle(np.exp(5j * times))
    rows = np.column_stack([times, angle, 3 * times, np.arange(100) % 2, times]).astype(str)
    data = read(text([NAMES, *rows]), dt=0.05, angles="angle")
    np.testing.assert_allclose(data.states, np.outer(np.arange(39), [0.25, 0.15]), atol=1e-9)
    np.testing.assert_allclose(data.actions[:4, 0], [0.4, 0.4, 0.6, 0.6])


def test_a_log_past_the_limit_is_refused_unread(read):
    with pytest.raises(InputError, match="limit of 2,000,000 rows"):
        read(b"not even a table\n" * (table.MOST_ROWS + 2))


@pytest.mark.parametrize("cell", ["-2.518,25", "-2 518,25", "\N{MINUS SIGN}2\u202f518,25"])
def test_marks_between_thousands(read, cell):
    content = with_cell(2, "speed", "X").replace(",", ";").replace(".", ",").replace("X", cell)
    assert read(content).states[0, 1] == -2518.25
