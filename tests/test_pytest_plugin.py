"""The plugin, in real pytest processes."""

from xml.etree import ElementTree

import pytest
from samples import BREAK_THE_WATCH, LOOP, python, write

pytestmark = pytest.mark.slow

SUITE = """
import unittest, pytest, torch

def train(clear):
    w = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.1)
    for _ in range(4):
        if clear:
            optimizer.zero_grad()
        w.square().sum().backward()
        optimizer.step()

def test_healthy():
    train(True)

def test_stale():
    train(False)

@pytest.mark.gradwatch
def test_marked():
    train(False)

@pytest.mark.gradwatch(ignore=["stale-grad"])
class TestIgnored:
    def test_ignored(self):
        train(False)

@pytest.mark.gradwatch(ignore=["stale-grads"])
def test_misspelt():
    pass

def test_gradient_check():
    w = torch.ones(2, requires_grad=True)
    for scale in range(6):
        w.grad = None
        (scale * w).sum().backward()
        assert w.grad[0] == scale

def test_fixture(gradwatch):
    train(False)
    assert [finding.rule for finding in gradwatch.report.findings] == ["stale-grad"]

def test_own_failure():
    train(False)
    assert 1 == 2

def test_skipped():
    train(False)
    pytest.skip()

@pytest.mark.gradwatch
@pytest.mark.xfail(strict=True)
def test_known():
    train(False)

class TestCase(unittest.TestCase):
    def test_unittest(self):
        train(False)
"""
MARKED = {
    "test_marked": "failure",
    "test_misspelt": "error",
    "test_own_failure": "failure",
    "test_skipped": "skipped",
    "test_known": "skipped",
}


def run_suite(folder, *flags):
    """What did not pass, by name; and the output."""
    write(folder, SUITE, "test_training.py")
    result = python(folder, "-m", "pytest", "--strict-markers", "--junit-xml", "results.xml", *flags)
    cases = list(ElementTree.parse(folder / "results.xml").iter("testcase"))
    assert len(cases) == 11, result.stdout
    return {case.get("name"): outcome for case in cases for outcome in case}, result.stdout


def test_without_the_flag_only_marked_tests_are_watched(tmp_path):
    outcomes, _ = run_suite(tmp_path)
    assert {name: outcome.tag for name, outcome in outcomes.items()} == MARKED
    assert "did you mean 'stale-grad'" in outcomes["test_misspelt"].text


@pytest.mark.parametrize("workers", [0, 2])
def test_the_flag_watches_every_test(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    outcomes, output = run_suite(tmp_path, "--gradwatch", *(["-n", workers] if workers else []))
    tags = {name: outcome.tag for name, outcome in outcomes.items()}
    assert tags == {**MARKED, "test_stale": "failure", "test_unittest": "failure"}
    assert "error[stale-grad]" in outcomes["test_stale"].text
    assert "w.square().sum().backward()" in outcomes["test_stale"].text
    assert "assert 1 == 2" in outcomes["test_own_failure"].text
    assert output.count("Captured gradwatch call") == 1


@pytest.mark.parametrize("flags", [[], ["--gradwatch"]])
def test_torch_is_not_imported_for_tests_that_do_not_use_it(tmp_path, flags):
    write(tmp_path, "import sys\ndef test_it():\n    assert 'torch' not in sys.modules", "test_light.py")
    assert python(tmp_path, "-m", "pytest", *flags).returncode == 0


def test_bad_settings_stop_the_run_only_when_it_is_watched(tmp_path):
    write(tmp_path, "def test_it():\n    pass", "test_light.py")
    write(tmp_path, "[tool.gradwatch]\nignroe = []", "pyproject.toml")
    assert python(tmp_path, "-m", "pytest").returncode == 0
    result = python(tmp_path, "-m", "pytest", "--gradwatch")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "did you mean 'ignore'" in result.stderr


def test_a_failed_watch_fails_the_test(tmp_path):
    tests = "def test_flag():\n    train(3, True)\ndef test_fixture(gradwatch):\n    train(3, True)\n"
    write(tmp_path, BREAK_THE_WATCH + LOOP + tests, "test_training.py")
    output = python(tmp_path, "-m", "pytest", "--gradwatch").stdout
    assert "2 failed" in output and "test_fixture - Failed: gradwatch: the watch failed" in output


@pytest.mark.parametrize("workers", [0, 2])
def test_what_went_unchecked_is_listed_though_the_tests_pass(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    suite = """
        import pytest
        from gradwatch.run import watcher

        @pytest.mark.parametrize("number", range(3))
        def test_it(number):
            if number:
                watcher.running()[0].coordinator.unchecked("the replayed steps")
    """
    write(tmp_path, suite, "test_light.py")
    result = python(tmp_path, "-m", "pytest", "--gradwatch", *(["-n", workers] if workers else []))
    assert result.returncode == 0
    assert result.stdout.count("] and 1 more: the replayed steps") == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_baseline_accepts_old_findings_and_no_new_one(tmp_path, workers):
    if workers:
        pytest.importorskip("xdist")
    test = """
def test_{0}():
    {0} = torch.ones(2, requires_grad=True)
    for _ in range(4):
        {0}.square().sum().backward()
        with torch.no_grad():
            {0} -= 0.1 * {0}.grad
"""

    def run(names, option):
        write(tmp_path, "import torch\n" + "".join(map(test.format, names)), "test_training.py")
        flags = ["--gradwatch", f"{option}=accepted.json", *(["-n", workers] if workers else [])]
        return python(tmp_path, "-B", "-m", "pytest", *flags)

    assert run(["old", "gone"], "--gradwatch-write-baseline").returncode == 0
    output = run(["new", "old"], "--gradwatch-baseline").stdout
    assert "1 failed, 1 passed" in output and "FAILED test_training.py::test_new" in output
    assert output.count("nothing matched") == 1
    assert "nothing matched `stale-grad:gone in test_training.py (baseline)`\n" in output


def test_a_failing_session_writes_no_baseline(tmp_path):
    write(tmp_path, "def test_it():\n    assert False", "test_light.py")
    result = python(tmp_path, "-m", "pytest", "--gradwatch", "--gradwatch-write-baseline=accepted.json")
    assert "was not written" in result.stdout and not (tmp_path / "accepted.json").exists()


def test_the_experiments_flag_watches_every_test_with_experiments(tmp_path):
    text = """
        from gradwatch.run import watcher
        def test_watched():
            assert [one.settings.experiments for one in watcher.running()] == [True]
    """
    write(tmp_path, text, "test_flag.py")
    assert "1 passed" in python(tmp_path, "-m", "pytest", "--gradwatch-experiments").stdout
