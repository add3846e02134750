"""DeepSpeed's ZeRO stages 1 and 2, on two CPU ranks over loopback. No extra installs DeepSpeed."""

import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest

import gradwatch

pytestmark = pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")

STEPS = 40
# The stage, the backward passes for each update, and the type of the weights.
SETUPS = [(1, 1, "float32"), (1, 2, "bfloat16"), (2, 1, "float32"), (2, 2, "bfloat16")]
PROGRAM = """
import json, os, sys
import deepspeed, torch
from torch import nn
import gradwatch

def train(stage, passes, dtype, fault=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
        "bf16": {"enabled": dtype == "bfloat16"},
    }
    optimizer = torch.optim.AdamW((model[0] if fault == "unoptimized-param" else model).parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(engine.global_rank)
    for _ in range(int(sys.argv[1]) * passes):
        loss = engine(torch.randn(4, 4, dtype=getattr(torch, dtype))).square().mean()
        penalty = model[0].weight.square().sum()
        engine.backward(loss + 0.01 * (penalty.detach() if fault == "constant-term" else penalty))
        engine.step()
    return [p.tolist() for p in model.parameters()]

deepspeed.init_distributed("gloo")
for number, setup in enumerate(json.loads(sys.argv[2])):
    plain = train(*setup)
    for fault in (None, "constant-term", "unoptimized-param"):
        with gradwatch.watch(quiet=True) as watch:
            weights = train(*setup, fault)
        assert fault or weights == plain, f"the watch changed the weights under {setup}"
        watch.report.save(f"{number}-{fault}-{os.environ['RANK']}.json")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(PROGRAM)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launch, "train.py", str(STEPS), json.dumps(SETUPS)]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return lambda setup, fault: [
        gradwatch.load(folder / f"{SETUPS.index(setup)}-{fault}-{rank}.json") for rank in (0, 1)
    ]


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_a_correct_run_is_silent_and_counted_exactly(reports, setup):
    for report in reports(setup, None):
        found = [(finding.rule, finding.message) for finding in report.findings]
        assert (found, report.backwards, report.updates) == ([], STEPS * setup[1], STEPS)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("fault", ["constant-term", "unoptimized-param"])
def test_a_fault_is_caught(reports, setup, fault):
    for report in reports(setup, fault):
        assert [finding.rule for finding in report.findings] == [fault]
