"""Records of several ranks, and of training libraries."""

import sys
from pathlib import Path

import pytest
import recorded as r
import torch
from recorded import MLP, edited
from samples import command, python, write

import gradwatch

pytestmark = pytest.mark.slow

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
RANKS = """
import runpy, gradwatch, torch.distributed as dist
dist.init_process_group("gloo")
for name in ("ddp", "fsdp", "tensor_parallel", "unsynced", "one_astray"):
    with gradwatch.watch(quiet=True, record=name):
        runpy.run_path(f"{name}.py")
dist.barrier()
dist.destroy_process_group()
"""
MESH = "from torch.distributed.device_mesh import init_device_mesh\nmesh = init_device_mesh('cpu', (2,))\n"
INTERLEAVED = {"loss(x, y).b": "loss(x[mesh.get_rank() :: 2], y[mesh.get_rank() :: 2]).b"}
WRAPPERS = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model)\n",
    "fsdp": "from torch.distributed.fsdp import fully_shard\nfully_shard(model[2], mesh=mesh)\n"
    "fully_shard(model, mesh=mesh)\n",
    "tensor_parallel": "from torch.distributed.tensor import parallel as tp\n"
    "tp.parallelize_module(model, mesh, {'0': tp.ColwiseParallel(), '2': tp.RowwiseParallel()})\n",
    "unsynced": "",
    "one_astray": "model[0].bias.data += mesh.get_rank()\n",
}


@pytest.mark.skipif(torch.__version__ < "2.7", reason="2.6 has FSDP2 for GPUs only")
def test_two_ranks_equal_one(tmp_path, record, on_host):
    for name, wrapper in WRAPPERS.items():
        split = {} if name in ("tensor_parallel", "one_astray") else INTERLEAVED
        write(tmp_path, edited(MLP, {"optimizer = ": f"{MESH}{wrapper}optimizer = "}, split), f"{name}.py")
    write(tmp_path, RANKS)
    job = python(tmp_path, *TORCHRUN, "train.py", env=LOOPBACK)
    assert job.returncode == 0, job.stderr
    single = record(edited(MLP))
    for name in ("ddp", "fsdp", "tensor_parallel"):
        result = gradwatch.compare(single, name)
        assert result
        assert (result.judged, result.runs[1].ranks) == (12, 2)
        assert result.runs[1].losses == pytest.approx(result.runs[0].losses, rel=1e-4)
    first = gradwatch.compare(single, "unsynced").first
    assert (first.step, first.stage) == (1, "gradient")
    first = gradwatch.compare(single, "one_astray").first
    assert (first.rank, first.stage, first.names) == (1, "weights", ("model.0.bias",))

    changed = record(edited(MLP, {"nn.ReLU(), nn.Linear(128, 3": "nn.ELU(), nn.Linear(128, 3"}))
    assert [gradwatch.compare(changed, name).first.names[0] for name in ("ddp", "fsdp")] == ["model.3"] * 2
    for name in ("ddp", "fsdp"):
        (tmp_path / name / "rank1.gwrec").unlink()
    assert "only 1 of its 2 ranks" in gradwatch.compare(single, "ddp").notes[0]
    with pytest.raises(gradwatch.ReportError, match="only 1 of its 2 ranks"):
        gradwatch.compare(single, "fsdp")


def test_ranks_that_the_script_starts_share_the_record(tmp_path, record, on_host):
    write(tmp_path, edited(MLP, {"optimizer = ": f"{MESH}{WRAPPERS['ddp']}optimizer = "}, INTERLEAVED), "ddp.py")
    text = """
        import os, runpy, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            runpy.run_path("ddp.py")
            dist.barrier()
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    write(tmp_path, text)
    job = command(tmp_path, "run", "--record", "two", "train.py", env=LOOPBACK)
    assert job.returncode == 0, job.stderr
    result = gradwatch.compare(record(edited(MLP)), "two")
    assert result
    assert (result.judged, result.runs[1].ranks, result.runs[1].ending) == (12, 2, "finished")


LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, pair):
        return loss(*pair)
    def configure_optimizers(self):
        return optimizer
halves = [half for step in range(1, 13) for half in zip(*(part.chunk(2) for part in batch(step)))]
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False,
    enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(Task(), torch.utils.data.DataLoader(halves, batch_size=None))
"""


def test_lightning_with_accumulation_equals_a_plain_loop(compared, on_host):
    pytest.importorskip("lightning")
    result = compared(edited(MLP), edited(MLP).partition(r.START)[0] + LIGHTNING)
    assert result
    assert result.judged == 12


def test_trainer_with_accumulation_equals_its_large_batch(record, on_host):
    pytest.importorskip("transformers", minversion="4.47")
    text = Path(__file__).parents[2].joinpath("examples/trainer_accumulation.py").read_text()
    result = gradwatch.compare(*(record(text.replace("sys.argv[1:]", f"[{parts}]")) for parts in (1, 4)))
    assert result
    assert result.judged == 5
