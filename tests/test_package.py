"""The version, the requirements, and what importing the package needs."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

import lightning_softentropy

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def python(code):
    """Return what the code prints in a new interpreter."""
    return subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=120).strip()


def test_the_build_takes_its_version_from_the_package():
    assert "version" not in PYPROJECT["project"]
    assert (ROOT / PYPROJECT["tool"]["hatch"]["version"]["path"]).samefile(lightning_softentropy.__file__)
    assert str(Version(lightning_softentropy.__version__)) == lightning_softentropy.__version__


def test_reading_the_version_imports_no_library():
    code = """
import sys
before = set(sys.modules)
from lightning_softentropy import __version__
print(*(name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    assert python(code) == "lightning_softentropy"


def test_each_lower_bound_is_the_release_that_ci_tests():
    lines = (ROOT / ".ci" / "floors.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if "==" in line]
    tested = {pin.name: Version(exact.version) for pin in pins for exact in pin.specifier}
    project = PYPROJECT["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["hf"]):
        assert requirement.name in tested
        for bound in requirement.specifier:
            assert (bound.operator, Version(bound.version)) == (">=", tested[requirement.name]), requirement
