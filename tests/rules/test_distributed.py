"""Real processes, over gloo on loopback."""

import os
import subprocess
import sys

import pytest
import torch

import gradwatch
from gradwatch.run.catalog import RULES

pytestmark = pytest.mark.slow

ENVIRONMENT = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
KINDS = ["ddp", "views", "unused", "zero"] + ["fsdp"] * (torch.__version__ >= "2.7")  # 2.6 has FSDP2 for GPUs only
PROGRAM = """
import contextlib, json, sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
import gradwatch

class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.heads = nn.Linear(4, 8), nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 2)])
    def forward(self, x, head=None):
        hidden = self.stem(x).tanh()
        return self.heads[0](hidden) + self.heads[1](hidden) if head is None else self.heads[head](hidden)

def train(kind, rank, clears):
    torch.manual_seed(0)
    net, head, quiet = Branching(), None, contextlib.nullcontext
    if kind == "fsdp":
        model = fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    else:
        model = DDP(net, gradient_as_bucket_view=kind == "views", find_unused_parameters=kind == "unused")
        quiet = model.no_sync
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    torch.manual_seed(rank)
    for step in range(90 if clears else 4):
        head = rank if kind == "unused" else None
        with quiet():
            model(torch.randn(4, 4), head).square().mean().backward()
        model(torch.randn(4, 4), head).square().mean().backward()
        optimizer.step()
        if clears:
            optimizer.zero_grad(set_to_none=kind != "views")
    weight = net.stem.weight.detach()
    return (weight.full_tensor() if kind == "fsdp" else weight).tolist()

def work(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    for kind in sys.argv[2:]:
        plain = train(kind, rank, True)
        for clears in (True, False):
            with gradwatch.watch(quiet=True) as watch:
                weights = train(kind, rank, clears)
            assert weights == plain or not clears
            watch.report.save(f"{kind}-{clears}-{rank}.json")
    with gradwatch.watch(quiet=True) as watch:
        model, temperature = DDP(Branching()), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.01)
        for step in range(4):
            optimizer.zero_grad()
            (model(torch.randn(4, 4)) / temperature).square().mean().backward()
            optimizer.step()
    watch.report.save(f"outside-True-{rank}.json")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, args=(sys.argv[1],), nprocs=2)
"""


def python(folder, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "train.py").write_text(PROGRAM)
    python(folder, "train.py", (folder / "store").as_uri(), *KINDS)
    return lambda kind, clears: [gradwatch.load(folder / f"{kind}-{clears}-{rank}.json") for rank in (0, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_parallelism(reports, kind):
    assert [(r.findings, r.updates, r.ranks) for r in reports(kind, True)] == [([], 90, (0,)), ([], 90, (1,))]
    assert [[finding.rule for finding in report.findings] for report in reports(kind, False)] == [["stale-grad"]] * 2


def test_a_temperature_outside_the_wrapper_is_not_reduced(reports):
    (finding,) = reports("outside", True)[0].findings
    assert (finding.rule, finding.severity, finding.tensors) == ("unsynced-grad", "warning", ("temperature",))


@pytest.mark.parametrize("example", ["wrong", "right"])
def test_the_examples_of_unsynced_grad(tmp_path, example):
    (tmp_path / "train.py").write_text(getattr(RULES["unsynced-grad"], example))
    python(tmp_path, "-m", "gradwatch", "run", "--json", "out.json", "train.py")
    report = gradwatch.load(tmp_path / "out.json")
    assert report.backwards and [(f.rule, f.ranks) for f in report.findings] == [("unsynced-grad", (0, 1))] * (
        example == "wrong"
    )
