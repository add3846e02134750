"""What holds on every device. `test_simulated_device.py` runs this file on the simulated accelerator too."""

import itertools
import os
import weakref

import pytest
import torch
from programs import MODEL, SGD, need_saved_tensors

import gradwatch
from gradwatch.observe import devices, reading
from gradwatch.run.catalog import RULES

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = MODEL + "model, x, y = model.cuda(), x.cuda(), y.cuda()\n"


@needs_gpu
@pytest.mark.parametrize("name", ["stale-grad", "missing-grad", "nonfinite-grad", "dead-grad", "leaked-grad"])
def test_rules_hold_when_backward_runs_on_autograds_threads(run, name):
    for example, expected in ((RULES[name].wrong, [name]), (RULES[name].right, [])):
        moved = example.replace("torch.randn(16, 1)\n", "torch.randn(16, 1)\n" + ON_GPU.splitlines()[-1] + "\n", 1)
        assert run(moved).rules == expected


@needs_gpu
def test_ordinary_steps_never_synchronise(run):
    loop = """
        from gradwatch.observe.hooks.dispatch import DISPATCHER
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        try:
            for step in range(330):
                optimizer.zero_grad()
                loss().backward()
                is_ordinary = step > 70 and not DISPATCHER.observers[0].schedule.sampled
                torch.cuda.set_sync_debug_mode("error" if is_ordinary else "default")
                optimizer.step()
                torch.cuda.set_sync_debug_mode("default")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    """
    report = run(ON_GPU, loop).report
    assert (report.findings, report.updates) == ([], 330)


@needs_gpu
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


LATE_NAN = """
for step in range(1, 121):
    optimizer.zero_grad()
    (model(x).square() * (step != 100)).sqrt().sum().backward()
    optimizer.step()
"""


def test_a_late_answer_still_gives_the_right_step_and_line(run):
    finding = run(SGD, LATE_NAN).only("nonfinite-grad")
    assert finding.first_step == 100 and "sqrt" in finding.location.source


def test_a_late_nan_in_the_batch_is_put_down_to_the_batch(run):
    need_saved_tensors()
    loop = """
        for step in range(1, 161):
            optimizer.zero_grad()
            batch = x * (torch.nan if step == 151 else 1)
            scores = model(batch).repeat(1, 2)
            nn.functional.cross_entropy(scores, (y[:, 0] > 0).long()).backward()
            optimizer.step()
    """
    finding = run(SGD, loop).only("nonfinite-grad")
    assert finding.first_step == 151 and "in the batch" in finding.help


def test_a_late_clip_of_scaled_gradients_is_counted_from_its_first_step(run, device):
    loop = f"""
        scaler = torch.amp.GradScaler("{device}")
        for step in range(1, 251):
            optimizer.zero_grad()
            scaler.scale(loss()).backward()
            if step <= 150:
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    """
    finding = run(SGD, loop).only("scaled-grad")
    assert (finding.first_step, finding.count) == (151, 100)


def test_a_strict_watch_waits_and_raises_before_the_update():
    variables = {}
    with pytest.raises(gradwatch.GradientError), gradwatch.watch(strict=True, quiet=True):
        exec(SGD + LATE_NAN, variables)
    assert variables["step"] == 100 and variables["model"][0].weight.isfinite().all()


TWO_NETWORKS = """
critic = nn.Linear(1, 1)
for_critic = torch.optim.SGD(critic.parameters(), lr=0.01)
"""
ITERATIONS = {
    "plain": "optimizer.zero_grad(); loss().backward(); optimizer.step()",
    "clipped": "optimizer.zero_grad(); loss().backward(); nn.utils.clip_grad_norm_(ws, 1.0); optimizer.step()",
    "gan": """
critic.zero_grad(); critic(y).square().mean().backward(); critic(model(x).detach()).mean().backward(); for_critic.step()
model.zero_grad(); critic(model(x)).square().mean().backward(); optimizer.step()""",
    "foreach": "loss().backward(); optimizer.step(); torch._foreach_zero_([w.grad for w in ws])",
    "fill": "loss().backward(); optimizer.step()\nfor w in ws: w.grad.fill_(0)",
    "logged norms": """
optimizer.zero_grad()
for _ in range(3): loss().backward(); norms = [w.grad.norm() for w in ws]
optimizer.step()""",
}


@pytest.mark.parametrize("kind", ITERATIONS)
def test_an_ordinary_step_never_waits(simulated, kind):
    with gradwatch.watch(quiet=True) as watch:
        exec(SGD + TWO_NETWORKS + "ws = list(model.parameters())", variables := {})
        iteration = compile(ITERATIONS[kind], "train.py", "exec")
        for step in range(200):
            exec(iteration, variables)
            if step == 100:
                before = simulated.counters().waits
        waits = simulated.counters().waits - before
    assert waits <= 8 and not [finding for finding in watch.report.findings if finding.severity != "note"]
    assert {row.clears for row in watch.report.tensors if row.backwards} <= {199, 200}


@pytest.mark.parametrize(("clear", "rules"), [("for one in aliases: one.zero_()", []), ("pass", ["stale-grad"])])
def test_a_late_clear_that_raises_no_version_is_told_from_a_stale_gradient(run, clear, rules):
    program = f"""
        for step in range(110):
            loss().backward()
            optimizer.step()
            aliases = aliases if step else [p.grad.data for p in model.parameters()]
            if step < 100:
                optimizer.zero_grad(set_to_none=False)
            else:
                {clear}
    """
    assert run(SGD, program).rules == rules


@pytest.fixture
def simulated(device):
    if device != "sim":
        pytest.skip("needs the simulated accelerator")
    from simdevice import simdevice

    return simdevice


def test_a_report_in_mid_run_has_exact_counts(run):
    loop = """
        import gradwatch
        counts = []
        for step in range(1, 121):
            optimizer.zero_grad(); loss().backward(); optimizer.step()
            counts += [gradwatch.last_report().updates] if step % 40 == 0 else []
    """
    assert run(SGD, loop).variables["counts"] == [40, 80, 120]


def test_a_terminated_watch_does_not_wait_for_a_stuck_device(simulated):
    from gradwatch.run import watcher

    with gradwatch.watch(quiet=True) as watch:
        exec(SGD + "for _ in range(75): optimizer.zero_grad(); loss().backward(); optimizer.step()", {})
        watcher.running()[-1].is_terminated = True  # this device only goes on as more kernels are launched
        before = simulated.counters().waits
    assert simulated.counters().waits == before and 48 <= watch.report.updates < 75
    assert any("did not answer" in sentence for sentence in watch.report.unchecked)


def test_a_forked_child_never_frees_a_copy_that_is_on_its_way(simulated):
    pending = weakref.ref(held := reading.read([torch.ones(2)]))
    if not (child := os.fork()):
        del held
        os._exit(int(pending() is None))
    assert os.waitpid(child, 0)[1] == 0
    del held
    assert pending() is None


def fail_with(error):
    def fail(*args):
        raise error

    return fail


@pytest.mark.parametrize("name", ["samples", "squares"])
def test_running_out_of_memory_skips_a_measurement(run, monkeypatch, name):
    original, calls = getattr(reading, name), itertools.count()
    fail = fail_with(torch.OutOfMemoryError("out of memory"))
    monkeypatch.setattr(reading, name, lambda *args: (fail if next(calls) == 3 else original)(*args))
    outcome = run(SGD, "for _ in range(20): loss().backward(); optimizer.step()")
    assert outcome.rules == ["stale-grad"] and (outcome.report.updates, outcome.report.failed) == (20, False)
    assert any("want of memory" in sentence for sentence in outcome.report.unchecked)


def test_a_failed_kernel_is_not_our_own_failure(run, monkeypatch):
    monkeypatch.setattr(reading, "squares", fail_with(RuntimeError("CUDA error: device-side assert triggered")))
    report = run(SGD, "loss().backward(); optimizer.step()").report
    assert not report.failed and any("the device reported an error" in sentence for sentence in report.unchecked)


def test_updates_through_data_are_counted_without_reading_values(run):
    loop = """
        for _ in range(150):
            loss().backward()
            for p in model.parameters(): p.data -= 1e-3 * p.grad; p.grad = None
    """
    report = run(MODEL, loop).report
    assert (report.findings, report.updates) == ([], 150)


def test_a_captured_backward_with_an_eager_step_is_unchecked_and_not_reused(run, monkeypatch):
    program = """
        from gradwatch.observe import devices
        scaler = torch.amp.GradScaler("cpu")
        for is_captured in (False, True):
            optimizer.zero_grad()
            devices.is_capturing = lambda: is_captured
            scaler.scale(loss()).backward()
            devices.is_capturing = lambda: False
            for _ in range(4 if is_captured else 1):
                scaler.step(optimizer)
                scaler.update()
    """
    monkeypatch.setattr(devices, "is_capturing", devices.is_capturing)
    monkeypatch.setattr(devices, "CAPTURING", [torch.cuda])
    report = run(SGD, program).report
    assert (report.findings, report.backwards) == ([], 1) and any("device graph" in text for text in report.unchecked)
