"""Jobs whose ranks are started by a launcher, by a framework or by a scheduler, with real processes."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import samples
import torch
from samples import command

import gradwatch
from gradwatch.run.launcher import given_rank

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
DDP = """
import os, sys, torch
from torch import nn, distributed
distributed.init_process_group("gloo")
is_faulty = "faulty" in sys.argv and distributed.get_rank() == 1
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(80):
    if not is_faulty:
        optimizer.zero_grad()
    x = torch.randn(8, 4)
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()
distributed.destroy_process_group()
"""
ACCELERATE = """
import sys, torch
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
is_faulty = "faulty" in sys.argv and accelerator.process_index == 1
model = torch.nn.Linear(4, 1)
loader = torch.utils.data.DataLoader(torch.randn(1280, 4), 8)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), loader)
for x in loader:
    if not is_faulty:
        optimizer.zero_grad()
    accelerator.backward((model(x) - x[:, :1]).square().mean())
    optimizer.step()
accelerator.end_training()
"""
LIGHTNING = """
import sys, torch, lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        return (self.layer(x) - x[:, :1]).square().mean()
    def optimizer_zero_grad(self, epoch, index, optimizer):
        if "faulty" not in sys.argv or self.global_rank == 0:
            optimizer.zero_grad()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(1280, 4), 8))
"""
PIPELINE = """
import torch
from torch import nn, distributed
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
distributed.init_process_group("gloo")
rank, layer = distributed.get_rank(), nn.Linear(4, 4)
schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    schedule.step(torch.randn(8, 4)) if rank == 0 else schedule.step(target=torch.randn(8, 4))
    optimizer.step()
"""
FSDP2 = """
import torch
from torch import nn, distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
distributed.init_process_group("gloo")
model, mesh = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), init_device_mesh("cpu", (2,))
for part in (model[0], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(12):
    optimizer.zero_grad()
    (model(torch.randn(8, 4)) - 1).square().mean().backward()
    optimizer.step()
distributed.destroy_process_group()
"""


def accelerate_launch():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--multi_gpu --num_processes 2 --num_machines 1 --main_process_port {port}"
    return [sys.executable, "-m", "accelerate.commands.launch", *options.split()]


def job(name):
    if name != "torchrun":
        pytest.importorskip(name)
    return {"torchrun": (DDP, TORCHRUN), "accelerate": (ACCELERATE, accelerate_launch()), "lightning": (LIGHTNING, [])}[
        name
    ]


@pytest.mark.parametrize("name", ["torchrun", "accelerate", "lightning"])
def test_a_fault_on_rank_1_is_in_the_one_report(tmp_path, name):
    script, launcher = job(name)
    samples.write(tmp_path, script)
    result = command(tmp_path, "run", "--json", "out.json", *launcher, "train.py", "faulty")
    report = gradwatch.load(tmp_path / "out.json")
    assert (result.returncode, report.complete, report.ranks, report.updates) == (0, True, (0, 1), 80), result.stderr
    assert [(finding.rule, finding.ranks) for finding in report.findings] == [("stale-grad", (1,))]
    assert result.stderr.count("gradwatch: 1 error") == 1


@pytest.mark.parametrize("name", ["torchrun", "accelerate", "lightning"])
def test_a_correct_job_passes_check_with_all_ranks_at_the_same_step(tmp_path, name):
    script, launcher = job(name)
    samples.write(tmp_path, script)
    result = command(tmp_path, "check", "--fail-on", "note", "--json", "out.json", *launcher, "train.py")
    report = gradwatch.load(tmp_path / "out.json")
    assert (result.returncode, report.complete, report.ranks, report.updates) == (0, True, (0, 1), 50), result.stderr
    assert "Traceback" not in result.stderr


def test_the_stages_of_a_pipeline_stop_together(tmp_path):
    samples.write(tmp_path, PIPELINE)
    result = command(tmp_path, "run", "--steps", "5", "--json", "out.json", *TORCHRUN, "train.py")
    report = gradwatch.load(tmp_path / "out.json")
    assert (result.returncode, report.updates, report.findings) == (0, 5, []), result.stderr


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on the CPU")
def test_the_unsharded_copies_of_fsdp2_are_not_counted(tmp_path):
    samples.write(tmp_path, FSDP2)
    result = command(tmp_path, "run", *TORCHRUN, "train.py")
    verdict = " ".join(result.stderr.partition("gradwatch: ")[2].split())
    assert verdict.startswith("no findings in 4 tensors") and "not optimized" not in verdict, result.stderr


def test_a_command_keeps_its_output_and_status(tmp_path):
    code = "import os, sys; print(os.environ.get('PYTHONPATH'), sys.path, 'gradwatch' in sys.modules); sys.exit(7)"
    plain, watched = samples.python(tmp_path, "-c", code), command(tmp_path, "run", sys.executable, "-c", code)
    assert (watched.stdout, watched.returncode) == (plain.stdout, 7)


def test_a_signal_reaches_the_command_and_the_report_is_kept(tmp_path):
    samples.write(tmp_path, samples.LOOP + "train(3, False)\nprint('ready', flush=True)\nimport time\ntime.sleep(99)")
    words = [sys.executable, "-m", "gradwatch", "run", "--json", "out.json", sys.executable, "train.py"]
    with subprocess.Popen(words, cwd=tmp_path, env=samples.environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM and gradwatch.load(tmp_path / "out.json").updates == 3


@pytest.mark.parametrize(
    "start", ["subprocess.run(words)", "subprocess.run(words, env={})", "os.system(' '.join(words))"]
)
def test_a_script_that_only_starts_the_training_gets_its_report(tmp_path, start):
    samples.write(tmp_path, samples.LOOP + "train(3, False)")
    (tmp_path / "sweep.py").write_text(f"import os, subprocess, sys\nwords = [sys.executable, 'train.py']\n{start}")
    command(tmp_path, "run", "--json", "out.json", sys.executable, "sweep.py")
    assert [finding.rule for finding in gradwatch.load(tmp_path / "out.json").findings] == ["stale-grad"]


def test_deepspeeds_local_rank_goes_to_the_script(tmp_path):
    samples.write(tmp_path, "import sys\nprint(sys.argv[1:])")
    assert command(tmp_path, "--local_rank=1", "run", "--quiet", "train.py", "a").stdout == "['--local_rank=1', 'a']\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=2", (1, 2)),
        ("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=4", None),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8", (5, 8)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
    ],
)
def test_the_rank_under_slurm_and_open_mpi(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(variable.split("=") for variable in variables.split()))
    assert given_rank() == expected
