import pytest
import torch
from programs import MODEL

from gradwatch.rules import RULES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = MODEL + "model, x, y = model.cuda(), x.cuda(), y.cuda()\n"


@pytest.mark.parametrize("name", ["stale-grad", "missing-grad", "nonfinite-grad", "dead-grad", "leaked-grad"])
def test_rules_hold_when_backward_runs_on_autograds_threads(run, name):
    for example, expected in ((RULES[name].wrong, [name]), (RULES[name].right, [])):
        moved = example.replace("torch.randn(16, 1)\n", "torch.randn(16, 1)\n" + ON_GPU.splitlines()[-1] + "\n", 1)
        assert run(moved).rules == expected


def test_a_settled_loop_never_synchronises(run):
    loop = """
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        try:
            for step in range(330):
                torch.cuda.set_sync_debug_mode("error" if step > 150 else "default")
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    """
    report = run(ON_GPU, loop).report
    assert (report.findings, report.updates) == ([], 330)


def test_nothing_runs_during_graph_capture(run):
    loop = """
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss().backward()
            optimizer.step()
        for _ in range(5):
            graph.replay()
    """
    report = run(ON_GPU, loop).report
    assert (report.findings, report.backwards) == ([], 3)
