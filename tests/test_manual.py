"""The manual's commands and examples run, its links hold, and it names every key."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from chips import Host, missing, newest_clang

import torchkrl
from torchkrl.cli.defaults import GROUPS, node
from torchkrl.cli.verbs import descriptions
from torchkrl.components import built_in
from torchkrl.training.settings import KEYS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "DEVELOPERS.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(sh|python|py|c)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NO_FIGURES = "report.figures=false"
TEXTS = {page: page.read_text("utf-8") for page in PAGES}
TUTORIALS = [page for page in PAGES if BLOCK.search(TEXTS[page])]
# These take long even in a hurry, so only the slow tests run them.
LONG = ("extending.md", "firmware.md", "gymnasium.md", "logs.md")
RUNS = [(page, True) for page in TUTORIALS if page.name not in LONG]
RUNS += [pytest.param(page, False, marks=pytest.mark.slow) for page in TUTORIALS]


def cheaper(arguments):
    if arguments[0] in ("--help", "--cfg", *descriptions()):
        return arguments
    budget = ["train.episodes=2"] * ("train.transitions" not in " ".join(arguments))
    return [*arguments, *budget * ("env=log" not in arguments), "eval.episodes=1", NO_FIGURES]


def check_the_ovens_self_test():
    for suffix in "ch":
        text = Path(f"firmware/oven.{suffix}").read_text()
        Path(f"firmware/controller.{suffix}").write_text(text.replace("oven", "controller"))
    for compiler in ("cc", newest_clang()):
        for flags in [] if missing(compiler) else [["-O2"], ["-O2", "-ffast-math"]]:
            assert Host(Path("firmware").absolute(), *flags, compiler=compiler).selftest() == 0


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(("page", "quick"), RUNS, ids=lambda x: getattr(x, "name", x))
def test_commands_and_examples_run(page, quick, cli, hurry, tmp_path, monkeypatch):
    if quick:
        hurry()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(tmp_path)
    for block in BLOCK.finditer(TEXTS[page]):
        language, text = block.groups()
        if language in ("c", "py"):  # A file to save, under the last name that the page gave.
            Path(re.findall(r"`(\w+\.(?:c|py))`", TEXTS[page][: block.start()])[-1]).write_text(
                text
            )
        elif language == "python":
            exec(text, {})
        else:
            for program, *arguments in map(shlex.split, text.replace("\\\n", "").splitlines()):
                if program == "cd":
                    monkeypatch.chdir(*arguments)
                elif program == "torchkrl":
                    status, output = cli(*(cheaper(arguments) if quick else arguments))
                    assert status == 0, output
                else:
                    subprocess.run([program, *arguments], check=True)
    if page.name == "README.md":
        check_the_ovens_self_test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_hold(page):
    for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", TEXTS[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", TEXTS[path], re.MULTILINE)
            assert heading in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_every_key_and_public_name_is_documented():
    keys = set(KEYS.values())
    for group, base in GROUPS.items():
        keys |= {f"{group}.{key}" for kind in built_in(base) for key in node(kind)}
    tables = TEXTS[ROOT / "docs/configuration.md"] + TEXTS[ROOT / "docs/logs.md"]
    absent = [key for key in keys if f"`{key}`" not in tables]
    assert [key for key in absent if not key.endswith("_target_")] == []
    named = set(re.findall(r"`(\w+)", TEXTS[ROOT / "docs/python.md"]))
    assert named >= set(torchkrl.__all__)
