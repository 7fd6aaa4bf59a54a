"""The wheel holds every source file under the one name hodsl, and runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("build")

ROOT = Path(__file__).parents[1]
FOLDERS = {"hodsl": "hodsl", "grammar": "hodsl/grammar", "backends": "hodsl/backends"}  # and their place in the wheel
SCRIPT = """
import importlib.metadata, hodsl
print(hodsl.__file__)
(script,) = importlib.metadata.distribution("hodsl").entry_points.select(group="console_scripts", name="hodsl")
raise SystemExit(script.load()())
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, in a copy, so that nothing left by an earlier build gets in."""
    copy = tmp_path_factory.mktemp("checkout")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
    with zipfile.ZipFile(*copy.glob("dist/*.whl")) as archive:
        yield archive


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    sources = {
        f"{place}/{Path(parent, file).relative_to(ROOT / folder).as_posix()}"
        for folder, place in FOLDERS.items()
        for parent, _, files in os.walk(ROOT / folder)
        for file in files
        if "__pycache__" not in parent and not file.startswith(".")
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_its_script_runs_in_another_folder(wheel, tmp_path):
    wheel.extractall(tmp_path)
    command = [sys.executable, "-c", SCRIPT, "explain", "h[i] = sum_j A[j,i] * x[j]"]
    printed = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
    assert Path(printed.splitlines()[0]).samefile(tmp_path / "hodsl/__init__.py")
    assert "strategy" in printed
