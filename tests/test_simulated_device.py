"""Runs the rules' examples and the tests of devices on the simulated accelerator, in a process of their own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

SELECTION = [
    "observe/test_devices.py",
    "rules/test_rules.py::test_the_wrong_example_gets_its_rule_and_reads_as_recorded",
    "rules/test_rules.py::test_the_right_example_is_clean",
    "rules/test_rules.py::test_the_examples_hold_beyond_the_first_sampled_steps",
    "rules/test_rules.py::test_every_way_to_clear_counts",
    "run/test_history.py",
    "test_incidents.py::test_the_step_and_the_sample",
    "run/test_trackers.py::test_log_every_logs_those_steps_with_every_key",
]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs a C++ compiler, on Linux")
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the device is written for torch 2.13")
def test_the_verdicts_are_the_same_on_an_accelerator(device):
    if device != "cpu":
        pytest.skip("this process has a device already")
    command = [sys.executable, "-m", "pytest", "-q", "--device", "sim", "-p", "no:cacheprovider", *SELECTION]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-5000:]
