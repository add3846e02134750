"""`wrong-schedule`. Each program runs ten epochs of twelve batches."""

import pytest
from programs import SGD

LOOP = """
import warnings
from torch.optim.lr_scheduler import *
warnings.simplefilter("ignore")
group = optimizer.param_groups[0]
{make}
for epoch in range(10):
    for batch in range(12):
        value = nn.functional.mse_loss(model(x + torch.randn(16, 4)), y)
        value.backward()
        if batch % {window} == {window} - 1:
            optimizer.step()
            optimizer.zero_grad()
        {each_batch}
    {each_epoch}
"""
STEP = "s.step()"
SEQUENCE = (
    "s = SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=10), CosineAnnealingLR(optimizer, 110)], [10])"
)


def program(make, each_batch="pass", each_epoch="pass", window=1):
    return SGD + LOOP.format(make=make, each_batch=each_batch, each_epoch=each_epoch, window=window)


FAULTS = {
    "never stepped": ("never steps", program("s = StepLR(optimizer, 3)")),
    "stuck in its warm-up": (
        "never steps",
        program("s = LinearLR(optimizer, 0.01)", each_epoch="if epoch > 20: s.step()"),
    ),
    "stepped after the loop": ("only once", program("s = StepLR(optimizer, 3)") + STEP),
    "two for one optimizer": (
        "same optimizer",
        program(
            "w = torch.ones(1, requires_grad=True); other = torch.optim.SGD([w], lr=0.01)\n"
            "s = StepLR(optimizer, 4)\nt = StepLR(optimizer, 4)",
            "w.square().sum().backward(); other.step(); other.zero_grad()",
            "s.step(); t.step()",
        ),
    ),
    "cosine in epochs": ("past its length", program("s = CosineAnnealingLR(optimizer, 10)", STEP)),
    "milestones in epochs": ("next to nothing", program("s = MultiStepLR(optimizer, [6])", STEP)),
    "plateau on each batch": (
        "next to nothing",
        program("s = ReduceLROnPlateau(optimizer, patience=2)", "s.step(value.item())"),
    ),
    "each micro-batch": (
        "several times",
        program("s = LambdaLR(optimizer, lambda t: max(0, 1 - t / 60))", STEP, window=2),
    ),
    "twice an epoch": ("several times", program("s = StepLR(optimizer, 7)", each_epoch="s.step(); s.step()")),
    "one cycle by the epoch": ("too seldom", program("s = OneCycleLR(optimizer, 0.1, 120)", each_epoch=STEP)),
    "sized in micro-batches": (
        "too seldom",
        program("s = CosineAnnealingLR(optimizer, 120)", "if batch % 2: s.step()", window=2),
    ),
    "warm-up by the epoch": (
        "too seldom",
        program("s = LambdaLR(optimizer, lambda t: min(1, (t + 1) / 50))", each_epoch=STEP),
    ),
    "overwritten by hand": (
        "overwritten",
        program("s = StepLR(optimizer, 2)", each_epoch="s.step(); group['lr'] = 0.01"),
    ),
    "overwritten by a warm-up": (
        "overwritten",
        program("s, w = StepLR(optimizer, 2), LambdaLR(optimizer, lambda t: min(1, (t + 1) / 5))", "w.step()", STEP),
    ),
    "old optimizer": (
        "no longer makes",
        program("s = StepLR(optimizer, 2); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)", each_epoch=STEP),
    ),
    "made in each epoch": ("made afresh", program("", each_epoch="s = StepLR(optimizer, 3); s.step()")),
    "a metric for the epoch": ("metric", program("s = StepLR(optimizer, 3)", each_epoch="s.step(loss().item())")),
    "a rate for a factor": (
        "returns a learning rate",
        program("s = LambdaLR(optimizer, lambda t: 0.01 * 0.9**t)", each_epoch=STEP),
    ),
}
RIGHT = {
    "cosine in updates": program("s = CosineAnnealingLR(optimizer, 120)", STEP),
    "cosine in epochs": program("s = CosineAnnealingLR(optimizer, 10)", each_epoch=STEP),
    "cosine in micro-batches": program("s = CosineAnnealingLR(optimizer, 120)", STEP, window=2),
    "a run that stops early": program("s = CosineAnnealingLR(optimizer, 1000)", STEP),
    "one cycle": program("s = OneCycleLR(optimizer, 0.1, 120)", STEP),
    "cycles": program("s = CyclicLR(optimizer, 1e-6, 0.01, 10)", STEP),
    "restarts": program("s = CosineAnnealingWarmRestarts(optimizer, 30)", STEP),
    "a sequence": program(SEQUENCE, STEP),
    "a chain": program("s = ChainedScheduler([ConstantLR(optimizer), ExponentialLR(optimizer, 0.9)])", each_epoch=STEP),
    "plateau": program("s = ReduceLROnPlateau(optimizer, patience=0)", each_epoch="s.step(1.0)"),
    "a warm-up, then epochs": program(
        "s, w = StepLR(optimizer, 4), LinearLR(optimizer, 0.01, total_iters=12)", "w.step()", STEP
    ),
    "one kept for later": program("s, later = StepLR(optimizer, 4), ExponentialLR(optimizer, 0.5)", each_epoch=STEP),
    "its rate copied across": program(
        "s = StepLR(optimizer, 4); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)",
        each_epoch="s.step(); optimizer.param_groups[0]['lr'] = group['lr']",
    ),
    "a floor": program(
        "s = ExponentialLR(optimizer, 0.5)", each_epoch="s.step(); group['lr'] = max(group['lr'], 0.004)"
    ),
    "a step of its own": program("class Own(LRScheduler):\n    def step(self): pass\ns = Own(optimizer)", STEP),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(run, name):
    words, text = FAULTS[name]
    finding = run(text).only("wrong-schedule")
    assert words in finding.message and finding.evidence


@pytest.mark.parametrize("name", RIGHT)
def test_look_alikes(run, name):
    assert run(RIGHT[name]).report.findings == []


def test_an_overwritten_rate_is_blamed_on_the_line_that_overwrites_it(run):
    text = program("s = StepLR(optimizer, 2)", "pass", "s.step()\n    group['lr'] = 0.01")
    assert run(text).only("wrong-schedule").location.source == "group['lr'] = 0.01"
    assert run(FAULTS["overwritten by a warm-up"][1]).only("wrong-schedule").location.source == "w.step()"


def test_a_step_that_a_short_run_does_not_reach_is_a_note(run):
    findings = run(program("s = StepLR(optimizer, 3)", each_epoch="if epoch > 20: s.step()")).report.findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("wrong-schedule", "note")]


def test_a_warm_up_that_outlasts_the_run_is_a_note(run):
    (finding,) = run(program("s = LinearLR(optimizer, 0.01, total_iters=1000)", STEP)).report.findings
    assert finding.severity == "note" and "longer than the whole run" in finding.message


def test_a_run_that_is_cut_short_might_still_have_stepped(run):
    assert run(FAULTS["never stepped"][1], "raise ValueError", raises=ValueError).report.findings == []


PER_MICRO_BATCH = """
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: max(0.05, 1 - tick / 100))
for i in range(400):
    (loss() / 4).backward()
    if i % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
    schedule.step()
    if i == {stop}:
        raise KeyboardInterrupt
"""


@pytest.mark.parametrize(("stop", "severity"), [(-1, "warning"), (90, "note")])
def test_a_schedule_stepped_for_each_micro_batch_stays_reported_once_it_is_at_its_floor(run, stop, severity):
    [finding] = run(SGD, PER_MICRO_BATCH.format(stop=stop), raises=KeyboardInterrupt).report.findings
    assert (finding.rule, finding.severity) == ("wrong-schedule", severity)


def test_a_decay_that_holds_its_last_rate_does_no_harm(run):
    program = """
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.3, total_iters=10)
        for _ in range(120):
            optimizer.zero_grad(); loss().backward(); optimizer.step(); schedule.step()
    """
    assert run(SGD, program).report.findings == []
