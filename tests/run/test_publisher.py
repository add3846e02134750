"""What is announced and raised while a run goes on, for a finding whose line is found later."""

import re

import pytest
from samples import command, finding, report, write

from gradwatch import GradientError
from gradwatch.model.report import Location
from gradwatch.report.announce import Announcer
from gradwatch.run.publisher import Publisher
from gradwatch.run.settings import resolve

# From each step in `BROKEN`, one more model's loss gets a new term. That is not traced yet, so its line is found later.
PROGRAM = """\
import torch, gradwatch
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
nets = [torch.nn.Linear(4, 1) for _ in BROKEN]
optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
raised = []
for step in range(1, max(BROKEN) + 4):
    for index, (net, optimizer) in enumerate(zip(nets, optimizers)):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(net(x), y)
        if index == 0 and step >= BROKEN[0]:
            loss = loss + (net.bias * 0).sqrt().sum()
        if index == 1 and step >= BROKEN[1]:
            loss = loss + (net.bias * 0 + 1).acos().sum()
        try:
            loss.backward()
            optimizer.step()
        except gradwatch.GradientError:
            raised.append((step, bool(net.bias.isfinite().all())))
"""
SQRT, ACOS, BACKWARD = 13, 15, 17
ANNOUNCED = [("error", BACKWARD), ("moved", SQRT), ("error", BACKWARD), ("moved", ACOS)]


def program(*broken):
    return f"BROKEN = {broken}\n{PROGRAM}"


def live_lines(stderr):
    return [(kind, int(line)) for line, kind in re.findall(r"\.py:(\d+):\s+(\w+)\[nonfinite-grad\]", stderr)]


@pytest.mark.parametrize("broken", [(8, 20), (100, 110)])
def test_a_finding_is_announced_once_and_then_only_its_new_line(run, capsys, on_host, broken):
    findings = run(program(*broken), quiet=False).report.findings
    assert [found.location.line for found in findings] == [SQRT, ACOS]
    stderr = capsys.readouterr().err
    assert live_lines(stderr) == ANNOUNCED
    assert re.search(rf"the error of step {broken[0]} now points here, and not to \S+:17 ", " ".join(stderr.split()))


def test_a_strict_watch_raises_once_for_each_finding_before_its_update(run, on_host):
    outcome = run(program(8, 20), strict=True, raises=GradientError)
    assert outcome.error is None
    assert outcome.variables["raised"] == [(8, True), (20, True)]


@pytest.mark.slow
def test_processes_announce_a_finding_and_its_new_line_once_between_them(tmp_path):
    write(tmp_path, program(8, 20), "child.py")
    write(tmp_path, "import subprocess, sys\nfor _ in range(2):\n    subprocess.run([sys.executable, 'child.py'])")
    assert live_lines(command(tmp_path, "run", "train.py").stderr) == ANNOUNCED


def announce(*reviews):
    """Give a publisher the findings of each review in turn, and then end the run."""
    announcer = Announcer(quiet=False)
    current = []
    publisher = Publisher(resolve(), announcer, None, lambda: report(findings=current[-1]), lambda: None)
    for findings in reviews:
        current.append(findings)
        publisher.findings(findings)
    announcer.withdraw(report(findings=current[-1]))


def at(line, **changes):
    return finding(rule="nonfinite-grad", location=Location("train.py", line), **changes)


@pytest.mark.parametrize(
    ("reviews", "expected"),
    [
        ([[at(9)], [at(3)], [at(4)]], [("error", 9), ("moved", 3), ("moved", 4)]),
        ([[at(9)], [at(3)], []], [("error", 9), ("moved", 3), ("withdrawn", 3)]),
        ([[at(9)], [at(9), at(3)], [at(3)]], [("error", 9), ("error", 3)]),
        ([[at(9)], [at(3, first_step=7)]], [("error", 9), ("error", 3), ("withdrawn", 9)]),
        ([[at(9)], [at(3, tensors=("other",), message="another")]], [("error", 9), ("error", 3)]),
    ],
)
def test_only_the_same_fault_counts_as_moved(capsys, reviews, expected):
    announce(*reviews)
    assert live_lines(capsys.readouterr().err) == expected
