"""requirements.lock pins every declared dependency, and is independent of the package index."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def read_locked_requirements():
    lines = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
    return [Requirement(line) for line in lines if not line.lstrip().startswith("#")]  # rejects `--index-url`


def test_lock_has_only_exact_versions():
    requirements = read_locked_requirements()
    assert requirements
    for requirement in requirements:
        assert requirement.url is None and [clause.operator for clause in requirement.specifier] == ["=="]


def test_lock_satisfies_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    locked = read_locked_requirements()
    for declared in map(Requirement, project["dependencies"] + extras):
        if declared.name != project["name"]:
            pins = [pin for pin in locked if canonicalize_name(pin.name) == canonicalize_name(declared.name)]
            assert pins, f"{declared.name} is not in requirements.lock. Run `make lock`."
            assert all(clause.version in declared.specifier for pin in pins for clause in pin.specifier), (
                declared
            )
