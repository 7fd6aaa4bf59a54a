"""The benchmark commands run, tiny, and report what they measured."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, run
from benchmarks.cases import CASES
from benchmarks.gpu_contests import BANDWIDTH, OPERATOR, Contest, Options, Result, run_all
from tests.devices import TRITON


def test_every_operator_agrees_with_plain_pytorch(capsys):
    run.main(["--widths", "4", "--graphs", "2", "--rounds", "1", "--peers", "plain"])
    printed = capsys.readouterr().out
    assert [case for case in CASES if f"| {case} | 4 |" not in printed] == []


@pytest.mark.parametrize("backend", ["numba", TRITON])
def test_the_cost_of_a_call(backend):
    command = [sys.executable, "-m", "benchmarks.overhead", "--backends", backend, "--only", "readout", "--calls", "1"]
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"TRITON_INTERPRET": "0"}}
    assert f"| readout | {backend} |" in subprocess.check_output(command, text=True, **options)


def test_a_rehearsal_of_the_gpu_command(capsys):
    small = "--device cpu --operators max --layers sswl --graphs 2 --width 4 --depth 2 --rounds 1 --no-compile"
    assert gpu.main([*small.split(), "--minutes", "30", "--tests", "test_mps_gets_scatter"]) == 0
    printed = capsys.readouterr().out
    for line in ["Tests: 1 passed", "| operator | max | 2 |", "| training step | sswl | 2 |", "| bandwidth |"]:
        assert line in printed


def test_what_fails_or_is_late_is_reported():
    options, later = Options(None, torch.device("cpu"), 4, 1, 1, ["plain"]), time.monotonic() + 600
    unknown, late = Contest(OPERATOR, "unknown", 1), Contest(OPERATOR, "max", 1)
    assert run_all([unknown], options, later, later) == {unknown: "KeyError: 'unknown'"}
    assert run_all([late], options, 0, 0) == {late: "out of time"}
    assert gpu.cells(late, "out of time", ["plain"])[3:] == ["–"] * 4 + ["not measured"]
    passed, summary = gpu.run_tests("test_mps_gets_scatter", 0)
    assert not passed and summary.endswith("(out of time)")


def test_targets_are_judged_against_the_fastest_peer():
    result = Result({"hodsl": 1, "plain": 5, "pygho": 2.5}, {"hodsl": 4, "plain": 2, "pygho": 10}, 0)
    found = gpu.cells(Contest(OPERATOR, "max", 1), result, ["plain", "pygho"])
    assert found[-3:] == ["2.50× (pygho)", "40%", "3×: missed; 50%: met"]
    found = gpu.cells(Contest(BANDWIDTH, "max", 1), Result({"hodsl": 4, "copy": 3}, {}, 12 * 10**9), [])
    assert found[-3:] == ["0.75× (copy): 3.0 of 4.0 GB/s", "–", "0.5×: met"]
