"""A private name of PyTorch's that is gone, or a patch that is never called, costs only the checks that need it."""

import json
import subprocess
import sys

import torch
from programs import SGD

from gradwatch.observe import private
from gradwatch.run.catalog import RULES

WATCH = f"""
import json, gradwatch
with gradwatch.watch(quiet=True) as watch:
    exec({SGD + "for _ in range(4): loss().backward(); optimizer.step()"!r})
report = watch.report
print(json.dumps([[finding.rule for finding in report.findings], report.unchecked, report.failed]))
"""
GONE = """
import torch, torch._dynamo
del torch.nn.utils.clip_grad._clip_grads_with_norm_, torch.serialization._load, torch._C._get_function_stack_at
del torch._foreach_norm, torch._C._nn.flatten_dense_tensors
torch.nn.parallel.DistributedDataParallel.forward = lambda self, *args: self.module(*args)
"""


def watched(changes):
    environment = {"OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", changes + WATCH], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_this_torch_lacks_nothing():
    from gradwatch.observe.availability import LOST

    assert LOST == {}


def test_the_other_checks_go_on_and_the_lost_ones_are_named():
    rules, unchecked, has_failed = watched(GONE)
    assert (rules, has_failed, len(unchecked)) == (["stale-grad"], False, 4)
    assert all(f"torch {torch.__version__}" in sentence for sentence in unchecked)
    for rule in ("misplaced-clip", "partial-resume", "constant-term", "unsynced-grad"):
        assert sum(f"`{rule}`" in sentence for sentence in unchecked) == 1


def test_a_name_that_every_check_needs_fails_the_watch():
    rules, [sentence], has_failed = watched("import torch, torch._dynamo\ndel torch._C._current_graph_task_id")
    assert (rules, has_failed) == ([], True) and "`torch._C._current_graph_task_id`" in sentence


def test_a_custom_function_that_is_applied_unheard_is_said_to_be_unchecked(run, monkeypatch):
    monkeypatch.setattr(private, "FUNCTION_NODE", type("Unused", (), {}))
    report = run(RULES["wrong-backward"].wrong, experiments=True).report
    [sentence] = report.unchecked
    assert "`wrong-backward`" in sentence and torch.__version__ in sentence and not report.failed


def test_a_probe_that_fails_costs_only_its_rules(run, monkeypatch):
    monkeypatch.delenv("GRADWATCH_TESTING")
    monkeypatch.setattr(private, "result_shapes", lambda node: node._renamed_in_a_later_torch)
    outcome = run(RULES["stale-grad"].wrong)
    [sentence] = outcome.report.unchecked
    assert outcome.rules == ["stale-grad"] and "`broadcast-loss`" in sentence and torch.__version__ in sentence
