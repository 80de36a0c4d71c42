"""The declared lower bounds are the versions that constraints-lowest.txt has the tests run on."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        requirement.name: Version(clause.version)
        for requirement in requirements
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_each_lower_bound_is_pinned_for_testing():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    declared = versions(project["dependencies"] + extras, ">=")
    assert declared == versions((ROOT / "constraints-lowest.txt").read_text().splitlines(), "==")
    assert declared.keys() >= {Requirement(line).name for line in project["dependencies"]}
    assert declared["torch"] >= Version("2.10")
