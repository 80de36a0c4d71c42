"""Logs of changes, wide and in long form, against evenly sampled tables of the same signals."""

import math
import random
import tracemalloc
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from test_log_rows import said, text  # noqa: F401

import torchkrl
from torchkrl import InputError, Log

START = datetime(2026, 3, 14, 22, tzinfo=UTC)
NAMES = {"state": "room", "action": "heater", "time": "when"}
LONG = {"tag": "entity", "value": "state"}


def room(seed=0, count=60):
    """Rows of (seconds, room, heater), a minute apart. The reading often stays as it was."""
    rng, rows, warmth, on = random.Random(seed), [], 18.0, 1
    for i in range(count):
        rows.append((60 * i, round(warmth, 1) + (i == count - 1), on))
        warmth += 0.05 * (17 - warmth) + 0.25 * on + rng.gauss(0, 0.03)
        on ^= rng.random() < 0.25
    return rows


def changes(rows, late=1):
    """Events of (seconds, signal, cell). The heater is written `late` after the reading."""
    events, before = [], (None, None)
    for time, warmth, on in rows:
        if warmth != before[0]:
            events.append((time, "room", str(warmth)))
        if on != before[1]:
            events.append((time + late, "heater", {0: "off", 1: "on"}.get(on, str(on))))
        before = warmth, on
    return sorted(events, key=lambda event: event[0])


def date(seconds):
    return (START + timedelta(seconds=seconds)).isoformat(timespec="milliseconds")


def long(events, stamp=date):
    return [["entity", "state", "when"], *([name, cell, stamp(at)] for at, name, cell in events)]


def wide(events, stamp=date):
    names = sorted({name for _, name, _ in events}, reverse=True)
    rows = ([stamp(at), *(cell * (name == own) for name in names)] for at, own, cell in events)
    return [["when", *names], *rows]


def table(rows):
    return [["when", "room", "heater"], *([date(at), *map(str, rest)] for at, *rest in rows)]


def steps(log, part=0):
    data = log.recorded[part]
    return np.column_stack([data.states, data.actions, data.next_states, data.truncated])


def expected(*stretches):
    return [
        (row[1], row[2], after[1], after is rows[-1])
        for rows in stretches
        for row, after in pairwise(rows)
    ]


ROWS = room()
EVENTS = changes(ROWS)


@pytest.fixture
def save(tmp_path):
    def call(content):
        path = tmp_path / f"log{len(list(tmp_path.iterdir()))}.csv"
        path.write_bytes((content if isinstance(content, str) else text(content)).encode())
        return path

    return call


@pytest.fixture(params=["long", "wide"])
def read(request, save):
    form, keys = {"long": (long, LONG), "wide": (wide, {"hold": True})}[request.param]

    def call(*files, stamp=date, holdout=None, **settings):
        paths = [save(form(events, stamp)) for events in files]
        apart = holdout and save(form(holdout, stamp))
        return Log(path=paths, holdout=apart, **NAMES | keys | settings)

    return call


@pytest.mark.parametrize("dt", [None, 60, 120, 600])
def test_changes_give_what_an_even_table_gives(read, save, dt):
    rows = room(count=200)
    log, even = read(changes(rows), dt=dt), Log(path=save(table(rows)), dt=dt, **NAMES)
    np.testing.assert_allclose(steps(log), steps(even), 0, 1e-12)
    assert (log.sample_time, log.time_unit) == (dt or 60, "s")
    assert log.task().actions.choices == even.task().actions.choices == [[0], [1]]


@pytest.mark.parametrize("seed", range(25))
def test_random_signals_match_a_loop_over_every_second(read, seed):
    """Late starts, gaps, repeated times, changes within steps, other signals and any row order."""
    rng, period = random.Random(seed), 10
    end = period * rng.randrange(80, 120)
    written = {
        "room": {at: rng.randrange(99) / 4 for at in range(0, end, period) if rng.random() < 0.7},
        "outside": {rng.randrange(end): rng.randrange(9) for _ in range(20)} | {37: 3},
        "heater": {rng.randrange(end): rng.randrange(50) for _ in range(60)} | {14: 5},
    }
    for values in written.values():
        values |= dict.fromkeys(rng.sample(sorted(values)[1:], 2), "unavailable")
    written["room"][end] = 30
    events = [(at, name, str(value)) for name in written for at, value in written[name].items()]
    events += [(rng.randrange(2 * end), "mode", rng.choice(["eco", "n/c"])) for _ in range(9)]
    rng.shuffle(events)
    events += rng.sample(events, 5)

    now, seconds = dict.fromkeys(written, "unavailable"), []
    for at in range(end + 1):
        now = {name: written[name].get(at, value) for name, value in now.items()}
        seconds.append([*now.values()])
    wanted = []
    for at in range(0, end, period):
        span = seconds[at : at + period + 1]
        if not any("unavailable" in second for second in span):
            mean = sum(second[2] for second in span[:-1]) / period
            wanted.append([*span[0][:2], mean, *span[-1][:2]])
    log = read(events, disturbances="outside", stamp=rng.choice([date, str]))
    assert log.sample_time == period
    np.testing.assert_allclose(steps(log)[:, :-1], wanted, 0, 1e-9)


ORDERS = {
    "by signal": sorted(EVENTS, key=lambda event: event[1]),
    "newest first": EVENTS[::-1],
    "the heater a moment early": changes(ROWS, late=-2),
    "one time for both": changes(ROWS, late=0),
    "capitals": [(at, name, cell.upper()) for at, name, cell in EVENTS],
    "true and false": [(*e[:2], {"on": "True", "off": "false"}.get(e[2], e[2])) for e in EVENTS],
    "an overwritten value": [(0, "room", "5"), *EVENTS],
    "an overwritten value, newest first": [(0, "room", "5"), *EVENTS][::-1],
    "scattered times": [(at + math.sin(at + 1), *rest) for at, *rest in EVENTS],
    "an export that starts between readings": [(-23, *e[1:]) for e in EVENTS[:2]] + EVENTS[2:],
    "the reading repeated with the heater": sorted(
        EVENTS + [(at, "room", str(ROWS[at // 60][1])) for at, n, _ in EVENTS if n == "heater"]
    ),
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_way_that_changes_are_written_does_not_matter(read, order):
    log = read(ORDERS[order])
    assert log.sample_time == 60
    np.testing.assert_array_equal(steps(log), expected(ROWS))


def test_the_step_is_the_sensors_period_though_most_readings_repeat(read):
    ticks = np.cumsum([0, *[3, 4, 1, 3, 5, 2] * 5]).tolist()
    rows = [(60 * i, sum(tick <= i for tick in ticks), i // 7 % 2) for i in range(ticks[-1] + 1)]
    np.testing.assert_array_equal(steps(read(changes(rows))), expected(rows))


def test_a_sensor_whose_clock_runs_slow_is_followed(read):
    rows = [(at * 1.0005, *rest) for at, *rest in room(count=3000)]
    log = read(changes(rows))
    assert log.sample_time == 60.03
    np.testing.assert_array_equal(steps(log), expected(rows))


def test_readings_with_no_period_are_sampled_at_their_median_spacing(read):
    times = np.cumsum(np.random.default_rng(0).integers(100, 500, 80)).tolist()
    log = read(changes([(at, i, i // 3 % 2) for i, at in enumerate(times)]))
    assert log.sample_time == round(np.median(np.diff(times)), -1)


def test_a_change_within_a_step_is_averaged_and_the_levels_stay(read):
    log = read(changes(ROWS, late=15))
    means = [0.25 * before[2] + 0.75 * row[2] for before, row in pairwise(ROWS[:-1])]
    np.testing.assert_allclose(steps(log)[:, 1], means)
    assert log.task().actions.choices == [[0], [1]]


def test_a_short_pulse_counts(read):
    readings = [event for event in EVENTS if event[1] == "room"]
    pulse = [(0, "heater", "off"), (601, "heater", "on"), (602.5, "heater", "off")]
    np.testing.assert_allclose(steps(read(readings + pulse))[:, 1], np.eye(59)[10] / 40, 0, 1e-5)


@pytest.mark.parametrize("cell", ["unavailable", "Unknown", "nan", "-9999"])
def test_nothing_is_held_across_a_gap(read, cell, said):  # noqa: F811
    events = [*changes(ROWS[:20]), (1170, "room", cell), *changes(ROWS[30:])]
    np.testing.assert_array_equal(steps(read(events)), expected(ROWS[:20], ROWS[30:]))
    assert "Nothing is held across gaps" in said.text


def test_a_gap_in_the_last_row_of_the_file_counts(read):
    events = [event for event in ORDERS["by signal"][::-1] if event[1] == "room" or event[0] < 1200]
    found = steps(
        read([*sorted(events, key=lambda e: (e[1] != "room", e[0])), (1230, "heater", "unknown")])
    )
    np.testing.assert_array_equal(found, expected(ROWS[:21]))


def test_a_long_silence_is_held_and_said(read, said):  # noqa: F811
    log = read(EVENTS + [(at + 36000, *rest) for at, *rest in EVENTS])
    assert len(steps(log)) == 659
    assert "'room' is held for as long as 32460" in said.text


def test_files_and_holdout_are_each_a_log_of_their_own(read):
    second, third = room(1), room(2)
    log = read(EVENTS, changes(second), holdout=changes(third))
    np.testing.assert_array_equal(steps(log), expected(ROWS, second))
    np.testing.assert_array_equal(steps(log, 1), expected(third))


def test_episodes_are_kept_apart_in_a_file_sorted_by_signal(save):
    runs = {"a": ROWS, "unknown": room(1)}
    rows = [[*row, run] for run in runs for row in long(changes(runs[run]), str)[1:]]
    content = [["entity", "state", "when", "run"], *sorted(rows, key=lambda row: row[0])]
    log = Log(path=save(content), episode="run", **NAMES | LONG)
    np.testing.assert_array_equal(steps(log), expected(*runs.values()))


def test_a_reward_is_a_signal_too(read):
    rewards = [(at, "comfort", str(at // 600)) for at in range(0, 3600, 600)]
    found = read(EVENTS + rewards, reward="comfort").recorded[0].rewards
    assert found.tolist() == [i // 10 for i in range(59)]


def test_clock_times_pass_midnight_if_the_rows_are_in_order(read):
    def clock(seconds):
        return date(seconds + 5400)[11:19]

    np.testing.assert_array_equal(steps(read(EVENTS, stamp=clock)), expected(ROWS))
    with pytest.raises(InputError, match="clock times with no date"):
        steps(read(ORDERS["by signal"], stamp=clock))


def test_other_signals_may_hold_any_text(save, said):  # noqa: F811
    cells = ["Total", '"a, b"', "1,2,3", '"two\nlines"', "", "#ff0000", '5" nail', "room"]
    others = [(-5, "text", cell) for cell in cells * 60]
    log = Log(path=save(long(others + EVENTS)), **NAMES | LONG | {"state": "Room"})
    np.testing.assert_array_equal(steps(log), expected(ROWS))
    assert f"480 of {480 + len(EVENTS)} rows are of signals that were not named" in said.text


SAVED = {
    "semicolons and decimal commas": lambda rows: text(rows, ";").replace(".", ","),
    "quotes": lambda rows: text([[f'"{cell}"' for cell in row] for row in rows]),
    "tabs, a byte-order mark and CRLF": lambda rows: (
        "\ufeff" + text(rows, "\t").replace("\n", "\r\n")
    ),
    "a title, blank rows and a footer": lambda rows: text([["Hall"], [], *rows, [], ["End"]]),
    "NA for empty cells": lambda rows: text([[cell or "NA" for cell in row] for row in rows]),
    "the header again": lambda rows: text([*rows[:9], rows[0], *rows[9:]]),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("form", "keys"), [(long, LONG), (wide, {"hold": True})])
def test_a_file_as_people_save_it_gives_the_clean_result(save, saved, form, keys):
    log = Log(path=save(SAVED[saved](form(EVENTS))), **NAMES | keys)
    np.testing.assert_array_equal(steps(log), expected(ROWS))


def test_an_ordinary_table_may_hold_switches_and_gaps(save):
    rows = [(at, "unavailable" if at == 1200 else x, ["OFF", "On"][on]) for at, x, on in ROWS]
    log = Log(path=save(table(rows)), **NAMES)
    np.testing.assert_array_equal(steps(log), expected(ROWS[:20], ROWS[21:]))


@pytest.mark.parametrize("time", ["when", None])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (long(EVENTS), "long form.*env.tag.*env.value"),
        (long([(0, "text", "a b")] * 500 + EVENTS), "long form.*row 502.*env.tag.*env.value"),
        (wide(EVENTS), "env.hold=true"),
        (wide(ORDERS["by signal"]), "env.hold=true"),
    ],
    ids=["long", "long after others", "wide", "wide by signal"],
)
def test_without_the_keys_the_message_names_them(save, content, message, time):
    with pytest.raises(InputError, match=message) as caught:
        steps(Log(path=save(content), **NAMES | {"time": time}))
    assert "separator" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (long(EVENTS), LONG | {"state": "rom"}, "no signal 'rom'.*Choose from: heater, room"),
        (long([*EVENTS, (9, "Room", "1")]), LONG | {"state": "ROOM"}, "may be any of"),
        (long([(9, "heater", "auto"), *EVENTS]), LONG, "row 2, column 'state': 'auto'"),
        (long([(9, "room", "18,5"), *EVENTS]), LONG, "row 2: more cells"),
        (long([(0, "room", "1"), (1, "heater", "unknown")]), LONG, "'heater' never has a value"),
        (long(EVENTS[:2]), LONG, "Set env.dt"),
        (long([*EVENTS[:1], (1, "room", ""), (2, "heater", "1")]), LONG | {"dt": 1}, "no step at"),
        (long([]), LONG, "no rows"),
        ([*wide(EVENTS)[:9], [date(500), "on"], *wide(EVENTS)[9:]], {"hold": True}, "row 10: too"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_is_named_with_its_place_or_remedy(save, content, settings, message):
    with pytest.raises(InputError, match=message):
        steps(Log(path=save(content), **NAMES | settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tag": "entity"}, "both env.tag.* and env.value"),
        ({"tag": "entity", "value": "entity"}, "three different columns"),
        ({"hold": "yes"}, "true or false"),
        ({"hold": True, "time": None}, "env.time"),
        (LONG | {"terminal": "done"}, "env.terminal"),
    ],
)
def test_keys_that_do_not_fit_are_refused_before_any_reading(settings, message):
    with pytest.raises(InputError, match=message):
        Log(path="absent.csv", **NAMES | settings)


@pytest.mark.parametrize(("files", "dt"), [(1, 1e-6), (2, 0.003)])
def test_too_many_steps_are_refused_before_they_are_made(read, files, dt):
    steps(read(EVENTS))  # Imports take memory too.
    log = read(*[EVENTS] * files, dt=dt)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"limit of 2,000,000\. Raise env\.dt"):
            steps(log)
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def test_the_command_line_finds_the_even_tables_model(save, cli, hurry, tmp_path):
    hurry()
    rows, found = room(count=200), []
    common = "learner=identify env=log env.state=room env.action=heater env.time=when"
    forms = {"env.hold=false": table(rows), "env.tag=entity env.value=state": long(changes(rows))}
    for keys, content in forms.items():
        path, folder = save(content), tmp_path / f"run{len(found)}"
        rest = f"env.path={path}", f"hydra.run.dir={folder}", "report.figures=false"
        status, output = cli(*common.split(), *keys.split(), *rest)
        assert status == 0, output
        found.append(torchkrl.load_model(folder).simulate([[18.0]], [[1.0]] * 25))
    np.testing.assert_allclose(*found)
    assert np.max(found[1]) > 19
