"""`gradwatch check`: a dry run whose experiments cannot hurt, and whose status of 0 is earned."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
from programs import need_saved_tensors

pytestmark = pytest.mark.slow

LANGUAGE_MODEL = """
import os, sqlite3, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
with sqlite3.connect(os.environ["STARTS"]) as starts:
    starts.execute("create table if not exists starts (n)")
    starts.execute("insert into starts values (1)")
torch.manual_seed(0)
embed, head, calls = nn.Embedding(20, 8), nn.Linear(8, 20), []
optimizer = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.1)
def attend(h, diagonal):
    calls.append(1)
    return h + F.scaled_dot_product_attention(h, h, h, attn_mask=torch.ones(10, 10).tril(diagonal) > 0)
def train(body, rows=slice(None)):
    try:
        for step in range(12):
            text = torch.randint(20, (4, 11))
            logits = head(body(embed(text[:, :-1])))
            loss = F.cross_entropy(logits[rows].reshape(-1, 20), text[rows][..., 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(step, loss.item())
    finally:
        print("calls", len(calls))
"""
CRASHING = """
    import ctypes
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.is_used = False
            return h.sin()
        @staticmethod
        def backward(ctx, grad):
            if ctx.is_used or grad.dtype is torch.float64:
                ctypes.string_at(0)
            ctx.is_used = True
            return grad
    train(Once.apply)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs gradwatch on a program, and gives the process, the saved report and the number of starts."""
    import sqlite3

    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.setenv("STARTS", str(tmp_path / "starts.db"))

    def run(text, *words, prelude=LANGUAGE_MODEL):
        (folder / "train.py").write_text(prelude + textwrap.dedent(text))
        (tmp_path / "starts.db").write_bytes(b"")
        line = [sys.executable, "-m", "gradwatch", *words, "--json", "out.json", "train.py"]
        result = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=120)
        result.report = json.loads((folder / "out.json").read_text())
        result.outcomes = {experiment["rule"]: experiment["outcome"] for experiment in result.report["experiments"]}
        if prelude:
            [[result.starts]] = sqlite3.connect(tmp_path / "starts.db").execute("select count(*) from starts")
        return result

    run.folder = folder
    return run


@pytest.mark.parametrize(("steps", "starts"), [("5", 1), ("50", 2)])
def test_a_leak_under_a_checkpoint_is_found_without_changing_the_output(command, steps, starts):
    need_saved_tensors()
    program = "train(lambda h: checkpoint(attend, h, 1, use_reentrant=False))"
    checked = command(program, "check", "--steps", steps)
    assert [finding["rule"] for finding in checked.report["findings"]] == ["leaked-label"]
    assert list(checked.outcomes.values()) == ["failed", "passed", "passed", "skipped"]
    assert (checked.starts, "a second time" in checked.stderr) == (starts, starts == 2)
    assert (checked.returncode, checked.stdout) == (0, command(program, "run", "--steps", steps).stdout)


def test_a_leak_is_found_behind_a_fused_loss_that_takes_no_zeros(command):
    need_saved_tensors()
    program = """
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, logits, labels):
                ctx.set_materialize_grads(False)
                ctx.save_for_backward(logits, labels)
                return (logits.logsumexp(1) - logits.gather(1, labels[:, None])[:, 0]).mean(), logits.std()
            @staticmethod
            def backward(ctx, grad, unused):
                assert unused is None
                logits, labels = ctx.saved_tensors
                return grad * (logits.softmax(1) - F.one_hot(labels, 20)) / len(labels), None
        F.cross_entropy = lambda logits, labels: Fused.apply(logits, labels)[0]
        train(lambda h: attend(h, 1))
    """
    assert command(program, "check", "--steps", "4").outcomes["leaked-label"] == "failed"


def test_a_suspicion_from_one_batch_is_settled_by_a_second_run(command):
    need_saved_tensors()
    checked = command("train(lambda h: checkpoint(attend, h, 0, use_reentrant=False), 0)", "check", "--steps", "9")
    assert (checked.outcomes["unused-samples"], checked.starts) == ("failed", 2)


def test_a_program_of_pytorchs_own_nodes_is_run_once(command):
    need_saved_tensors()
    checked = command("train(lambda h: attend(h, 0))", "check")
    assert (checked.returncode, checked.starts, checked.outcomes["leaked-label"]) == (0, 1, "passed")


@pytest.mark.parametrize("steps", ["5", "50"])
def test_a_segfault_in_an_experiment_is_a_skip(command, steps):
    need_saved_tensors()
    checked = command(CRASHING, "check", "--steps", steps)
    assert (checked.returncode, checked.report["complete"]) == (0, True)
    assert checked.report["updates"] == min(int(steps), 12) and checked.stdout.endswith("calls 0\n")
    assert all(
        experiment["outcome"] == "skipped" and "SIGSEGV" in experiment["detail"]
        for experiment in checked.report["experiments"]
    )


def test_the_programs_files_are_held_back(command):
    (command.folder / "model.pt").write_text("trained for a week")
    checked = command("train(nn.Identity())\ntorch.save(head.state_dict(), 'model.pt')", "check")
    assert (command.folder / "model.pt").read_text() == "trained for a week"
    assert checked.returncode == 0 and "model.pt" in checked.stderr


@pytest.mark.parametrize(("words", "status"), [(["check"], 4), (["run", "--fail-on", "error"], 4), (["run"], 0)])
def test_a_run_without_training_earns_no_status_of_0(command, words, status):
    result = command("print('nothing')", *words, prelude="")
    assert (result.returncode, "the status is 4" in result.stderr) == (status, status == 4)


def test_a_failed_watch_earns_no_status_of_0(command, monkeypatch):
    monkeypatch.delenv("GRADWATCH_TESTING")
    broken = "from gradwatch.run.catalog import RULES\nRULES['stale-grad'].verdicts = None\ntrain(nn.Identity())"
    result = command(broken, "check")
    assert result.returncode == 4 and "the watch failed" in result.stderr


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import os, signal, time; os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)", -signal.SIGTERM),
        ("import os; os._exit(9)", 9),
    ],
)
def test_it_ends_as_the_program_does(command, program, status):
    assert command(program, "check", prelude="").returncode == status


@pytest.mark.parametrize("flag", ["--json", "--html", "--sarif", "--write-baseline"])
@pytest.mark.parametrize("content", [b'{"version": 2, "lr": 0.1}', b"<html>mine</html>", b"PK\x03\x04\xff", b"[]"])
def test_a_file_of_another_kind_is_not_replaced(tmp_path, capsys, flag, content):
    import samples

    from gradwatch.cli import main

    samples.report().save(report := tmp_path / "report.json")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    theirs.write_bytes(content)
    assert [main(["show", str(report), flag, str(path)]) for path in (ours, ours, theirs)] == [0, 0, 2]
    assert theirs.read_bytes() == content and "a file of another kind" in capsys.readouterr().err
