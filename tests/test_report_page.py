"""`report.html`: which runs write it, and what a real browser makes of it."""

import base64
import copy
import html
import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from browser import CHROMIUM, chromium
from conftest import HURRIED
from rigs import Slider
from stored_runs import STORED

import torchkrl
from torchkrl.cli.display import describe_run
from torchkrl.effort import using_effort
from torchkrl.plots.canvas import save
from torchkrl.plots.controller import sensitivity
from torchkrl.plots.run import figures
from torchkrl.report.clock import Clock
from torchkrl.training.run import Run

READING, ACTION = "<script>window.ran=1</script> $x$", "_a&amp;b \"c\" 'd' <img src=x>"
STILL = "</table><!--" + "long" * 15
PHONE, DESK = 360, 1200
QUIET = {"progress": False, "figures": False}
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="no chromium")


def write_log(folder, rows=150):
    rng, level, power = np.random.default_rng(0), [0.0], np.arange(rows) // 9 * 7 % 11
    for now in power[:-1]:
        level.append(level[-1] + (now - level[-1]) / 6)
    times = pd.date_range("2026-01-01", periods=rows, freq="5s")
    columns = {READING: level + rng.normal(0, 0.02, rows), ACTION: power, STILL: 1.0, "at": times}
    pd.DataFrame(columns).to_csv(path := folder / "<b>&.csv", index=False)
    return {"path": path, "state": [READING], "action": [ACTION], "time": "at", "continuous": True}


def words(folder, name="report.html"):
    return html.unescape(re.sub("<[^>]*>", "", (folder / name).read_text("utf-8")))


def level(folder):
    return re.search(r'id="verdict" class="(\w+)"', (folder / "report.html").read_text("utf-8"))[1]


def images(folder):
    found = re.findall(r'base64,([^"]*)"', (folder / "report.html").read_text("utf-8"))
    return sorted(map(base64.b64decode, found))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A tracker with hostile names, one of which is in a warning."""
    folder = tmp_path_factory.mktemp("hostile")
    log = torchkrl.Log(**write_log(folder), disturbances=[STILL])
    with using_effort(**HURRIED):
        settings = {"objective": torchkrl.Track(), "out": folder / "run", "progress": False}
        return torchkrl.train(torchkrl.GPMPC(), log, **settings)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def faults(browser, path, width):
    browser.open(path, width)
    checks = {
        "script": "document.scripts.length > 0 || 'ran' in window",
        "broken image": "[...document.images].some(image => !image.naturalWidth)",
        "overflow": "document.documentElement.scrollWidth > document.documentElement.clientWidth",
    }
    found = {name for name, check in checks.items() if browser.value(check)}
    asked = {url for url in browser.requests if not url.startswith("data:")}
    return found | ({"request"} if asked != {path.as_uri()} else set())


@needs_browser
@pytest.mark.parametrize("width", [PHONE, DESK])
def test_the_page_is_whole_by_itself_and_names_stay_text(run, browser, width, tmp_path):
    shutil.copy(run.folder / "report.html", tmp_path)
    assert faults(browser, tmp_path / "report.html", width) == set()
    assert browser.value("document.images.length") == 4
    assert "<b>&.csv" in browser.value("document.title")
    cells = browser.value("[...document.querySelectorAll('td')].map(cell => cell.innerText)")
    assert {READING, ACTION, STILL} <= set(cells)
    warned = browser.value("[...document.querySelectorAll('#warnings li')].map(x => x.innerText)")
    assert warned == run.summary["warnings"]
    assert any(STILL in warning for warning in warned)
    assert browser.value("document.querySelector('#verdict').getBoundingClientRect().bottom") < 800
    assert "trust" not in browser.value("document.body.innerText").lower()


@needs_browser
def test_the_browsers_checks_can_fail(browser, tmp_path):
    (tmp_path / "bad.html").write_text(f"{READING}{ACTION}<p>{'long' * 50}")
    found = faults(browser, tmp_path / "bad.html", PHONE)
    assert found == {"script", "broken image", "overflow", "request"}


def test_the_page_holds_the_folders_figures_and_the_terminals_lines(run):
    assert images(run.folder) == sorted(p.read_bytes() for p in run.folder.glob("figures/*.png"))
    printed, shown = describe_run(run), "".join(words(run.folder).split())
    assert f"Report: {run.folder / 'report.html'}" in printed
    shared = printed.rpartition("\n\n")[0]
    assert [line for line in shared.splitlines() if "".join(line.split()) not in shown] == []
    assert all(each in shared for each in ("delay margin (s)", "derivative time Td", "PI for"))


def test_axes_are_in_the_logs_time(run):
    drawn, predicted = dict(figures(run)), run.learner.predicted
    free_run, step = drawn["model_report"].axes
    response, (curves,) = drawn["controller_report"].axes[-1], drawn["sensitivity"].axes
    for axes in (free_run, step, response):
        assert axes.get_xlabel() == "time (s)"
        assert set(np.diff(axes.lines[0].get_xdata())) == {5}
    assert curves.get_xlabel() == "frequency (radians per s)"
    frequencies, sizes = curves.lines[0].get_data()
    np.testing.assert_allclose(frequencies, predicted.frequencies[-len(sizes) :] / 5)
    peak = predicted.summary["margins"]["gp_mpc"]["sensitivity_peak"]["value"]
    assert sizes.max() == pytest.approx(peak, rel=0.01)
    assert ACTION in step.get_legend().get_texts()[0].get_text()


def test_a_loop_that_may_be_unstable_is_not_drawn_as_calm(run, tmp_path):
    predicted = copy.deepcopy(run.learner.predicted)
    found = predicted.summary["margins"]
    found["gp_mpc"]["sensitivity_peak"]["value"] = found["pid"]["sensitivity_peak"]["high"] = None
    found["pid"]["chance_stable"] = 0.6
    (axes,) = sensitivity(predicted, Clock()).axes
    labels = [line.get_label() for line in axes.lines]
    assert labels[:3] == ["gp_mpc: unstable", "PID: chance of stability 60%", "PI"]
    assert (len(axes.lines[0].get_xdata()), len(axes.collections)) == (0, 1)
    found["pid"]["sensitivity_peak"]["value"] = found["pi"]["sensitivity_peak"]["value"] = None
    assert save(sensitivity(predicted, Clock()), tmp_path / "none.png").startswith(b"\x89PNG")


def test_without_figures_it_needs_no_plots_and_plot_adds_them(hurry, tmp_path, monkeypatch):
    hurry()
    log, folder = torchkrl.Log(**write_log(tmp_path)), tmp_path / "run"
    with monkeypatch.context() as patch:
        for name in [*sys.modules, "matplotlib", "torchkrl.plots"]:
            if name.startswith(("matplotlib", "torchkrl.plots")):
                patch.setitem(sys.modules, name, None)
        torchkrl.identify(log, out=folder, **QUIET)
    assert (level(folder), images(folder)) == ("trust", [])
    assert "written without figures" in words(folder)
    torchkrl.plot(folder)
    assert (level(folder), len(images(folder))) == ("trust", 1)


def test_a_run_that_is_stopped_keeps_no_earlier_verdict(hurry, tmp_path, monkeypatch):
    hurry()
    monkeypatch.setattr("torchkrl.plots.draw_run", lambda *_: {})
    log, folder = torchkrl.Log(**write_log(tmp_path)), tmp_path / "run"
    torchkrl.identify(log, out=folder, transitions=120, **QUIET)
    shutil.copy(folder / "checkpoints/last.ckpt", folder / "checkpoints/early.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "conclude", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            torchkrl.resume(folder, transitions=140)
    assert not (folder / "report.html").exists()
    torchkrl.plot(folder)
    torchkrl.plot(folder / "checkpoints/early.ckpt")
    assert "has not finished" in words(folder)
    assert "from 120 transitions" in words(folder, "early-report.html")
    torchkrl.resume(folder)
    assert "from 140 transitions" in words(folder)
    assert level(folder) == "trust"


def test_a_rig_reports_after_each_trial_even_with_no_model(hurry, tmp_path, monkeypatch, caplog):
    hurry()
    env = Slider()
    spaces = env.observation_space, env.action_space
    rig = torchkrl.Rig(torchkrl.GPMPC(), *spaces, objective=torchkrl.Track(), out=tmp_path)
    torchkrl.plot(tmp_path)
    assert "has not finished" in words(tmp_path)

    def trial():
        for _ in range(12):
            rig.step([0.0], setpoint=[0.5])
        return rig.end_trial([0.0])

    assert trial()["warnings"]
    assert level(tmp_path) == "stop"
    assert "There is no controller yet" in words(tmp_path)
    assert "Run a longer trial." in words(tmp_path)
    replace = type(tmp_path).replace

    def denied(path, target):
        if target.name == "report.html":
            raise PermissionError
        return replace(path, target)

    monkeypatch.setattr(type(tmp_path), "replace", denied)
    assert trial()["transitions"] == [24]
    assert "`torchkrl plot` brings it up to date" in caplog.text


def test_an_older_tracker_is_said_to_have_no_margins(hurry, tmp_path):
    hurry()
    folder = shutil.copytree(STORED / "format2/trackers/heat_and_cool", tmp_path / "run")
    torchkrl.plot(folder)
    said = words(folder)
    assert (level(folder), len(images(folder))) == ("unchecked", 2)
    assert "Margins were not computed" in said
    assert "Training again" in said
    assert "PI for air by heat: Kc = Kp = 4.45, Ti 8.473 steps" in said
    assert "dead time" in said


@pytest.mark.parametrize("form", ["format2", "format3"])
@pytest.mark.parametrize(
    "name", ["gp_mpc", "gp_mpc_memory", "gp_mpc_exciting", "gp_mpc_tracking", "identify", "grid_td"]
)
def test_stored_runs_of_the_two_learners_alone_get_a_page(form, name, tmp_path, monkeypatch):
    monkeypatch.setattr("torchkrl.plots.draw_run", lambda *_: {})
    torchkrl.plot(STORED / form / f"{name}.ckpt", out=tmp_path)
    pages = [words(tmp_path, page.name) for page in tmp_path.iterdir()]
    assert len(pages) == (name != "grid_td")
    assert all("What to do next" in page for page in pages)
