"""`gradwatch run` over child processes and under torchrun."""

import sys

import pytest
from samples import LOOP, command, python, write

from gradwatch import load

pytestmark = pytest.mark.slow

DDP = """
import torch, torch.distributed as dist
def train(rank=None, store=None):
    dist.init_process_group("gloo", **({"init_method": store, "rank": rank, "world_size": 2} if store else {}))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
    dist.barrier()
    dist.destroy_process_group()
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def assert_reported_once_with_both_ranks(result):
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stderr.splitlines() if line.startswith("gradwatch: ")]
    assert len(lines) == 2, result.stderr
    assert "error[stale-grad]" in lines[0]
    assert lines[1].startswith("gradwatch: 1 error in ")
    assert "times, on ranks 0, 1" in result.stderr


def test_children_of_every_start_method_are_merged(tmp_path):
    main = """
import multiprocessing
if __name__ == "__main__":
    train(2, True)
    for method in ("fork", "spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=train, args=(4, False))
        child.start()
        child.join()
        print(child.exitcode)
"""
    write(tmp_path, LOOP + main)
    result = command(tmp_path, "run", "--json", "out.json", "train.py")
    report = load(tmp_path / "out.json")
    assert result.stdout == "0\n0\n0\n"
    assert ([finding.rule for finding in report.findings], report.updates, report.complete) == (
        ["stale-grad"],
        14,
        True,
    )
    assert result.stderr.count("gradwatch: ") == 2


def test_pool_workers_report_and_loader_workers_add_nothing(tmp_path):
    main = """
import multiprocessing
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.starmap(train, [(3, True)] * 2)
print(sum(torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork")).item())
"""
    write(tmp_path, LOOP + main)
    result = command(tmp_path, "run", "train.py")
    assert (result.returncode, result.stdout) == (0, "28\n")
    checked = "no findings in 2 tensors and 6 updates"
    assert result.stderr.startswith(f"gradwatch: {checked}; 2 of 2 optimized tensors changed\n  loss")


def test_children_end_as_under_python(tmp_path):
    script = """
        import multiprocessing, time
        class Answer:
            pass
        def ask():
            return Answer()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply(ask)) is Answer)
            context = multiprocessing.get_context("fork")
            for _ in range(10):
                child = context.Process(target=time.sleep, args=(100,))
                child.start()
                child.terminate()
                child.join()
                print(child.exitcode)
            child = context.Process(target=divmod, args=(1, 0))
            child.start()
            child.join()
            print(child.exitcode)
    """
    write(tmp_path, script)
    (tmp_path / "tmp").mkdir()
    plain, watched = (
        python(tmp_path, "train.py"),
        command(tmp_path, "run", "train.py", env={"TMPDIR": f"{tmp_path}/tmp"}),
    )
    assert (watched.returncode, watched.stdout) == (0, plain.stdout)
    if sys.version_info >= (3, 11):  # before that, a frame cannot take itself out of a traceback
        assert watched.stderr.startswith(plain.stderr)
    assert not list((tmp_path / "tmp").iterdir())


def test_steps_in_a_child_stop_the_parent_that_waits_for_it(tmp_path):
    main = """
import multiprocessing
context = multiprocessing.get_context("fork")
results = context.Queue()
context.Process(target=results.get).start()
context.Process(target=train, args=(10**9, True)).start()
print(results.get())
"""
    write(tmp_path, LOOP + main)
    result = command(tmp_path, "run", "--steps", "4", "train.py")
    assert (result.returncode, result.stdout) == (0, "")
    checked = "no findings in 2 tensors and 4 updates"
    assert result.stderr.startswith(f"gradwatch: {checked}; 2 of 2 optimized tensors changed\n  loss")


def test_a_childs_finding_survives_a_killed_parent(tmp_path):
    main = """
import multiprocessing, os
child = multiprocessing.get_context("fork").Process(target=train, args=(4, False))
child.start()
child.join()
os.kill(os.getpid(), 9)
"""
    write(tmp_path, LOOP + main)
    assert command(tmp_path, "run", "--json", "out.json", "train.py", env={"TMPDIR": str(tmp_path)}).returncode == -9
    report = load(tmp_path / "out.json")
    assert ([finding.rule for finding in report.findings], report.complete) == (["stale-grad"], False)


def test_spawned_ranks_make_one_report(tmp_path):
    main = f"if __name__ == '__main__':\n    torch.multiprocessing.spawn(train, ('file://{tmp_path}/store',), nprocs=2)"
    write(tmp_path, DDP + main)
    assert_reported_once_with_both_ranks(command(tmp_path, "run", "--json", "out.json", "train.py", env=LOOPBACK))
    assert [finding.ranks for finding in load(tmp_path / "out.json").findings] == [(0, 1)]


@pytest.mark.parametrize("way", ["run", "watch"])
def test_torchrun_reports_once_with_both_ranks(tmp_path, way):
    write(tmp_path, DDP + ("train()" if way == "run" else "import gradwatch\nwith gradwatch.watch():\n    train()"))
    words = ["-m", "gradwatch", "run", "--json", "out.json"] if way == "run" else []
    assert_reported_once_with_both_ranks(python(tmp_path, *TORCHRUN, *words, "train.py", env=LOOPBACK))
    if way == "run":
        assert [load(tmp_path / f"out.rank{rank}.json").ranks for rank in (0, 1)] == [(0,), (1,)]
        assert not (tmp_path / "out.json").exists()
