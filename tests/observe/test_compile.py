"""In fresh processes, so that the compiler's counters are those of one program."""

import json
import subprocess
import sys

import pytest
from programs import MODEL

pytestmark = pytest.mark.slow

STEPS = {
    "model": """
fast = torch.compile(model, backend="aot_eager", fullgraph=True)
def step():
    if CLEARS: optimizer.zero_grad()
    (fast(x) - y).square().mean().backward()
    optimizer.step()
""",
    "whole step": """
@torch.compile(backend="aot_eager")
def step():
    if CLEARS: optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
""",
    "mode and schedule": """
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)
@torch.compile(backend="aot_eager")
def learn():
    model.train()
    (model(x) - y).square().mean().backward()
def step():
    if CLEARS: optimizer.zero_grad()
    learn()
    optimizer.step()
    schedule.step()
    model.eval()
""",
    "optimizer": """
update = torch.compile(lambda: optimizer.step(), backend="aot_eager")
def step():
    if CLEARS: model.zero_grad()
    loss().backward()
    update()
""",
}
DRIVER = """
import contextlib, json, sys
import gradwatch
from torch._dynamo.utils import counters

results = []
for is_watched, clears in [(False, False), (False, True), (True, True), (True, False)]:
    torch._dynamo.reset()
    counters.clear()
    variables = {"CLEARS": clears}
    with gradwatch.watch(quiet=True) if is_watched else contextlib.nullcontext() as watch:
        exec(compile(open(sys.argv[1]).read(), sys.argv[1], "exec"), variables)
        for _ in range(150 if clears else 6):
            variables["step"]()
    work = counters["frames"]["total"], sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]
    weights = variables["model"][0].weight.tolist()
    results.append([work, weights, watch and [f.rule for f in watch.report.findings], watch and watch.report.unchecked])
print(json.dumps(results))
"""


@pytest.mark.parametrize("kind", STEPS)
def test_no_added_breaks_or_recompilations_and_faults_are_still_caught(tmp_path, kind):
    (tmp_path / "train.py").write_text(
        f"{MODEL}optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)\n{STEPS[kind]}"
    )
    (tmp_path / "drive.py").write_text("import torch, torch._dynamo" + DRIVER)
    result = subprocess.run([sys.executable, "drive.py", "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    _, plain, watched, faulty = json.loads(result.stdout)  # the first round warms dynamo up
    assert plain[0][2] > 0 and watched[0][0] <= plain[0][0] and watched[0][1] <= plain[0][1]
    assert watched[0][2] == plain[0][2]
    assert watched[1:3] == [plain[1], []]
    assert faulty[2] == ["stale-grad"]
    if kind != "optimizer" or sys.version_info < (3, 14):  # there, dynamo may leave the step's hooks to run as usual
        assert any("inside `torch.compile`" in sentence for sentence in watched[3]) == (kind != "model")
    assert any("were not traced" in sentence for sentence in watched[3])
