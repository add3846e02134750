"""The flight recorder: incidents, the samples behind them, captures, the debugger and the report that stays current."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import samples
import torch
from pages import reading
from programs import need_saved_tensors

import gradwatch
from gradwatch.ledger.incidents import MOST_INCIDENTS
from gradwatch.report.page import page
from gradwatch.report.report import Report
from gradwatch.run.saving import Autosave

DATA = """
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, Subset
torch.manual_seed(0)
X = torch.rand(1600, 8) * 5
Y = X.log1p() @ torch.randn(8, 1) + 0.1 * torch.randn(1600, 1)
data, order = TensorDataset(X, Y), torch.randperm(1600).tolist()
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
bad = order[149 * 8 + 3]
def loss(x, y):
    return nn.functional.mse_loss(model(x.log1p()), y)
def train(batches):
    for x, y in batches:
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()
def ahead(loader):
    current = next(iterator := iter(loader))
    for following in iterator:
        yield current
        current = following
    yield current
"""
FAULTS = {"target": "Y[bad] = -9999", "input": "X[bad, 2] = -9999", "missing": "X[bad, 2] = float('nan')"}
ACCUMULATING = """
batches = {batches}
while group := [batch for _, batch in zip(range(4), batches)]:
    for x, y in group:
        (loss(x, y) / 4).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
"""
LOOPS = {
    "shuffled": "train(DataLoader(data, 8, sampler=order))",
    "subset": "train(DataLoader(Subset(data, order), 8))",
    "read ahead": "train(ahead(DataLoader(data, 8, sampler=order)))",
    "peek": "next(batches := iter(DataLoader(data, 8, sampler=order[-8:] + order)))\ntrain(batches)",
    "peek, read ahead": "next(batches := ahead(DataLoader(data, 8, sampler=order[-8:] + order)))\ntrain(batches)",
    "accumulation, peek": "next(peeked := iter(DataLoader(data, 2, sampler=order[-2:] + order)))"
    + ACCUMULATING.format(batches="peeked"),
    "peek, no data saved as loaded": """
        next(batches := iter(DataLoader(data, 8, sampler=order[-8:] + order)))
        train((x, y + 1) for x, y in batches)
    """,
    "workers": "train(DataLoader(data, 8, sampler=order, num_workers=2))",
    "accumulation": ACCUMULATING.format(batches="iter(DataLoader(data, 2, sampler=order))"),
    "accumulation, read ahead": ACCUMULATING.format(batches="ahead(DataLoader(data, 2, sampler=order))"),
    "evaluation": """
        for batch in DataLoader(data, 8, sampler=order):
            with torch.no_grad():
                sum(loss(*other) for other in DataLoader(Subset(data, order[:16]), 8))
            train([batch])
    """,
    "by hand": """
        del optimizer
        for x, y in DataLoader(data, 8, sampler=order):
            loss(x, y).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.01 * p.grad.clamp(-1, 1)
                    p.grad = None
    """,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_step_and_the_sample(run, device, loop, fault):
    if loop == "workers" and device != "cpu":
        pytest.skip("the data would lie on the device")
    outcome = run(DATA, FAULTS[fault], LOOPS[loop])
    [incident] = outcome.report.incidents
    assert (incident.step, incident.samples[0], incident.dataset) == (150, outcome.variables["bad"], "TensorDataset")
    assert incident.stands_out and incident.kind == ("spike" if fault == "target" else "nonfinite")
    assert incident.is_batch_finite is (fault != "missing")


@pytest.mark.parametrize("loop", ["peek", "read ahead"])
def test_a_sample_that_only_its_gradient_betrays_is_found_in_the_right_batch(run, on_host, loop):
    """The values of every batch are alike, so they could not tell which of two batches was used."""
    need_saved_tensors()
    fault = """
        def loss(x, y):
            weights = 1 + 1e4 * (x == X[bad]).all(1, keepdim=True)
            return nn.functional.mse_loss(model(x.log1p()) * weights, y)
    """
    outcome = run(DATA, fault, LOOPS[loop])
    [incident] = outcome.report.incidents
    assert (incident.samples[0], incident.ranked_by) == (outcome.variables["bad"], "gradient")


def test_it_is_printed_at_once_and_in_the_closing_lines_and_changes_no_status(tmp_path):
    samples.write(tmp_path, f"{DATA}{FAULTS['target']}\n{LOOPS['shuffled']}\nraise SystemExit('the end')")
    before, _, after = samples.command(tmp_path, "run", "--json", "out.json", "train.py").stderr.partition("the end")
    assert "spike at step 150" in before and "` grew most" in before and "spike at step 150" in after
    assert samples.command(tmp_path, "show", "--fail-on", "note", "out.json").returncode == 0
    assert "-9999" not in (tmp_path / "out.json").read_text()


def test_without_a_loader_the_row_of_the_batch_is_given(run, on_host):
    outcome = run(DATA, FAULTS["target"], "train(zip(X[order].split(8), Y[order].split(8)))")
    assert [(found.step, found.samples[0], found.dataset) for found in outcome.report.incidents] == [(150, 3, "")]


def test_an_iterable_data_set_gives_the_row_of_the_batch(run):
    rows = "class Rows(torch.utils.data.IterableDataset):\n  def __iter__(self): return map(data.__getitem__, order)"
    [incident] = run(DATA, FAULTS["target"], rows, "train(DataLoader(Rows(), 8))").report.incidents
    assert (incident.samples[0], incident.dataset) == (3, "")


HEALTHY = {
    "one sample at a time": "train(DataLoader(data, 1))",
    "a new task": "train(DataLoader(data, 8))\ntrain(DataLoader(TensorDataset(X, 20 - Y), 8))",
    "a scaler that starts too high": """
        scaler = torch.amp.GradScaler("cpu", init_scale=1e38)
        for x, y in DataLoader(data, 8):
            optimizer.zero_grad()
            scaler.scale(loss(x, y) / 10).backward()
            scaler.step(optimizer)
            scaler.update()
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_none(run, on_host, name):
    assert run(DATA, HEALTHY[name]).report.incidents == []


def test_a_bounded_number_is_kept_and_the_rest_are_counted(run):
    slow = "optimizer = torch.optim.SGD(model.parameters(), 1e-12)\nY[8 * 30 :: 8 * 4] = 9999"
    report = run(DATA, slow, "train(DataLoader(data, 8))").report
    assert [incident.step for incident in report.incidents] == list(range(31, 201, 4))[:MOST_INCIDENTS]
    assert report.incidents_omitted == len(range(31, 201, 4)) - MOST_INCIDENTS


def test_the_loader_is_left_as_it_was(run):
    program = DATA + "loader = DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))\n"
    plain = {}
    exec(program + "train(loader)", plain)
    watched = run(program, "train(loader)").variables
    assert all(map(torch.equal, plain["model"].parameters(), watched["model"].parameters()))


def test_the_page_marks_it_on_the_curves(visit, run):
    tab = visit(page(run(DATA, FAULTS["target"], LOOPS["shuffled"]).report))
    assert (
        "of TensorDataset" in tab.inner_text("#incidents") and tab.locator("#chart-loss .onset.incident").count() == 1
    )
    tab.click("#incident-0")
    assert reading(tab, "loss").startswith("at step 150")


@pytest.mark.parametrize(("loop", "count"), [("shuffled", 1), ("accumulation, read ahead", 4)])
def test_a_capture_replays_to_the_same_loss(run, tmp_path, on_host, loop, count):
    if "read ahead" in loop:
        need_saved_tensors()
    outcome = run(DATA, FAULTS["target"], LOOPS[loop], capture=tmp_path / "incidents")
    [incident], model = outcome.report.incidents, outcome.variables["model"]
    saved = torch.load(incident.capture, weights_only=True)
    assert (saved["step"], len(saved["batches"]), saved["other_batches"]) == (150, count, [])
    assert saved["optimizers"]["optimizer"]["state"][0]["step"] == 149
    model.load_state_dict(saved["models"]["model"])
    torch.set_rng_state(saved["rng"])
    assert incident.value in [(outcome.variables["loss"](*batch) / count).item() for batch in saved["batches"]]


def test_a_capture_holds_both_batches_where_it_is_not_known_which_was_used(run, tmp_path, on_host):
    outcome = run(DATA, FAULTS["target"], LOOPS["peek, no data saved as loaded"], capture=tmp_path / "incidents")
    saved = torch.load(outcome.report.incidents[0].capture, weights_only=True)
    [(_, targets)], [(_, other_targets)] = saved["batches"], saved["other_batches"]
    assert (-9999 in targets, -9999 in other_targets) == (False, True)


def test_training_goes_on_when_a_capture_does_not_fit(tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    samples.write(tmp_path, f"{DATA}{FAULTS['target']}\n{limit}\n{LOOPS['shuffled']}\nprint('done')")
    # Under the limit, Python would cut a module's cached bytecode short, and later tests could not import it.
    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    result = samples.command(tmp_path, "run", "--capture", "saved", "train.py", env=env)
    assert (result.stdout, result.returncode, os.listdir(tmp_path / "saved")) == ("done\n", 0, [])
    assert "step 150 could not be captured" in result.stderr


def test_the_example_replays_its_capture(tmp_path):
    result = samples.python(tmp_path, Path(__file__).parents[1] / "examples" / "replay_incident.py", check=True)
    recorded, replayed = result.stdout.split()[-3::2]
    assert recorded == replayed


@pytest.mark.parametrize(
    "program", [f"{FAULTS['input']}\n{LOOPS['shuffled']}", "optimizer.zero_grad = int\ntrain([data[:8]] * 9)"]
)
def test_the_debugger_opens_in_the_users_frame_before_the_update(tmp_path, program):
    samples.write(tmp_path, f"{DATA}{program}\nprint('done')")
    asked = "p x.shape, int(optimizer.state[model[0].bias]['step']), bool(model[0].bias.isfinite().all())\nc\n"
    result = samples.command(tmp_path, "run", "--pdb", "train.py", input=asked)
    assert "train.py(1" in result.stdout and ")train()" in result.stdout and result.stdout.endswith("done\n")
    assert f"(torch.Size([8, 8]), {149 if 'bad' in program else 1}, True)" in result.stdout
    assert ("NaN or infinity at step 150" if "bad" in program else "help: ") in result.stderr


def test_the_debugger_is_the_one_that_pythonbreakpoint_names(tmp_path):
    samples.write(tmp_path, f"{DATA}{FAULTS['input']}\n{LOOPS['shuffled']}")
    (tmp_path / "mine.py").write_text("import sys\ndef stop(): print(sorted(sys._getframe(1).f_locals))")
    result = samples.command(
        tmp_path, "run", "--pdb", "train.py", env=samples.environment(PYTHONBREAKPOINT="mine.stop")
    )
    assert result.stdout == "['batches', 'x', 'y']\n"


def test_without_input_the_debugger_stays_closed(tmp_path):
    samples.write(tmp_path, f"{DATA}{FAULTS['input']}\n{LOOPS['shuffled']}\nprint('done')")
    result = samples.command(tmp_path, "run", "--pdb", "train.py", stdin=subprocess.DEVNULL)
    assert result.stdout == "done\n" and result.stderr.count("no terminal or piped input") == 1


def test_a_killed_job_leaves_its_report(tmp_path):
    samples.write(tmp_path, f"{DATA}while True:\n    train(DataLoader(data, 8))")
    words = [sys.executable, "-m", "gradwatch", "run", "--json", "out.json", "--html", "out.html", "train.py"]
    with subprocess.Popen(words, cwd=tmp_path, env=samples.environment()) as process:
        while process.poll() is None and not (
            (path := tmp_path / "out.html").exists() and "so far in" in path.read_text()
        ):
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    assert json.loads((tmp_path / "out.json").read_text())["updates"] > 0
    assert "the job was still running when it last wrote" in samples.command(tmp_path, "show", "out.json").stdout


@pytest.mark.parametrize(("cost", "longest"), [(0.01, 30), (2, 200)])
def test_saving_comes_every_half_minute_or_takes_a_hundredth_of_the_time(cost, longest):
    now, times = [1.0], []

    def save(report):
        times.append(now[0])
        now[0] += cost

    autosave = Autosave(save, lambda: now[0])
    while now[0] < 1000:
        now[0] += 0.125
        if now[0] >= autosave.due_at:
            autosave.save_when_due(Report)
    assert times[-1] - times[-2] == pytest.approx(longest, abs=0.2) and times[0] < 4


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_watch_saves_its_report(run, tmp_path, name):
    run(DATA, FAULTS["target"], LOOPS["shuffled"], save=tmp_path / name)
    assert ('"kind": "spike"' if "json" in name else "spike at step 150") in (tmp_path / name).read_text("utf-8")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(gradwatch.UsageError, match="`save` would overwrite"):
        gradwatch.watch(save=tmp_path / "notes.txt")
