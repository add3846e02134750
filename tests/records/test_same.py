"""Runs that compute the same thing in another way."""

import json
from dataclasses import replace

import pytest
import recorded as r
from recorded import BARE, CONVNET, ENCODER, LORA, MLP, RECURRENT, edited

import gradwatch
from gradwatch.records.comparison import as_json
from gradwatch.records.page import page

CHANNELS_LAST = {"optimizer = ": "model.to(memory_format=torch.channels_last)\noptimizer = "}
SUMMED = {"(), y)": "(), y, reduction='sum') * 100"}
BY_HAND = {r.STEP: "    for p in model.parameters():\n        p.data -= 0.05 * p.grad\n"}
CLIPPED = {r.BACKWARD: r.BACKWARD + "    nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n"}
CLAMPED = {r.STEP: r.STEP + "    model[0].weight.data.clamp_(-0.1, 0.1)\n"}
IN_BACKWARD = {
    r.START: "own = {p: torch.optim.Adam([p], lr=0.003) for p in model.parameters()}\nfor p in own:\n"
    "    p.register_post_accumulate_grad_hook(lambda p: own[p].step())\n" + r.START,
    r.STEP: "",
}
CLOSURE = {r.BACKWARD: "", r.STEP: "    optimizer.step(lambda: loss(x, y).backward())\n"}
FUNCTIONAL = {
    r.BACKWARD: "    for p, g in zip(model.parameters(), torch.autograd.grad(loss(x, y), [*model.parameters()])):\n"
    "        p.grad = g\n"
}
SPLIT = {
    r.START: "both = [torch.optim.Adam(part.parameters(), lr=0.003) for part in (model[:2], model[2:])]\n" + r.START,
    r.STEP: "    for one in both:\n        one.step()\n",
}
REBOUND = {"w -= 0.2 * w.grad; b -= 0.2 * b.grad": "w, b = ((p - 0.2 * p.grad).requires_grad_() for p in (w, b))"}
HALVES = {"(x @ w + b - y)": "for a, c in zip(x.chunk(2), y.chunk(2)): (a @ w + b - c)", "mean()": "mean().div(2)"}
CASES = {
    "accumulated": (MLP, [r.steps(60)], [r.ACCUMULATED]),
    "accumulated-with-an-average": (MLP, [r.AVERAGED], [r.ACCUMULATED]),
    "accumulated-encoder": (ENCODER, [], [r.ACCUMULATED]),
    "accumulated-adapter": (LORA, [], [r.ACCUMULATED]),
    "accumulated-recurrent": (RECURRENT, [], [r.ACCUMULATED]),
    "large-rounding-in-the-key-bias": (ENCODER, [SUMMED, r.AVERAGED], [r.SHUFFLED]),
    "channels-last": (CONVNET, [], [CHANNELS_LAST]),
    "shuffled-rows": (CONVNET, [r.AVERAGED], [r.SHUFFLED]),
    "fused": (CONVNET, [], [r.FUSED]),
    "float64": (ENCODER, [], [r.FLOAT64]),
    "bfloat16": (MLP, [], [r.BFLOAT16]),
    "bfloat16-convnet": (CONVNET, [], [r.BFLOAT16]),
    "bfloat16-encoder": (ENCODER, [], [r.BFLOAT16]),
    "bfloat16-adapter": (LORA, [], [r.BFLOAT16]),
    "bfloat16-accumulated": (ENCODER, [r.BFLOAT16], [r.ACCUMULATED]),
    "scaled": (MLP, [], [r.SCALED]),
    "scaled-and-fused": (MLP, [], [r.SCALED, r.FUSED]),
    "by-hand": (MLP, [r.SGD], [BY_HAND]),
    "by-hand-and-clipped": (MLP, [r.SGD, CLIPPED], [BY_HAND]),
    "by-hand-and-clamped": (MLP, [r.SGD, CLAMPED], [BY_HAND]),
    "by-hand-with-statistics": (CONVNET, [r.SGD, r.AVERAGED], [BY_HAND]),
    "step-inside-backward": (MLP, [], [IN_BACKWARD]),
    "closure": (MLP, [], [CLOSURE]),
    "autograd-grad": (MLP, [], [FUNCTIONAL]),
    "two-optimizers": (MLP, [], [SPLIT]),
    "renamed-and-renumbered": (MLP, [], [{"model": "net", "128), nn.ReLU()": "128), nn.Identity(), nn.ReLU()"}]),
    "rebound": (BARE, [], [REBOUND]),
    "converged": (BARE, [r.steps(80)], [HALVES]),
}


@pytest.mark.parametrize("name", CASES)
def test_equivalent_runs_are_the_same(compared, name):
    program, both, edits = CASES[name]
    result = compared(edited(program, *both), edited(program, *both, *edits))
    assert result.first is None
    assert result.status == (0 if result.judged == result.common else 4)
    assert result.runs[0].steps == result.runs[1].steps == result.common >= 12
    assert result.judged >= (1 if "bfloat16" in name else 12)
    assert result.precision == ("bfloat16" if "bfloat16" in name else "float32")


def test_a_unit_that_rounding_moves_across_zero_is_no_difference(compared):
    hook = "model[2].register_forward_hook(lambda m, x, h: h + (EDGE - h.detach()) * edge)\n"
    edge = {r.START: "edge = torch.zeros(16, 128)\nedge[0, 0] = 1\n" + hook + r.START}
    rounded = {"model(x)": "model(x * (1 + 2e-7))"}
    one = edited(MLP, edge, r.SGD, r.steps(1), {"EDGE": "1e-6"})
    result = compared(one, edited(MLP, edge, r.SGD, r.steps(1), {"EDGE": "-1e-6"}, rounded))
    assert result
    assert result.steps[0].gradient > 1e-3


CHECKPOINT = {
    r.STEP: r.STEP + "    if step == 6:\n        torch.save([model.state_dict(), optimizer.state_dict()], 'c.pt')\n"
}
RESUME = {
    r.START: "for part, state in zip((model, optimizer), torch.load('c.pt')):\n    part.load_state_dict(state)\n"
    + r.START,
    "range(1, 13)": "range(7, 16)",
}


def test_a_resumed_run_is_judged_on_the_steps_that_both_have(record):
    whole, resumed = record(edited(CONVNET, CHECKPOINT)), record(edited(CONVNET, RESUME))
    result = gradwatch.compare(whole, resumed)
    assert result
    assert (result.runs[0].start, result.runs[1].start, result.common, result.judged) == (7, 1, 6, 12)
    assert "`b` begins with the weights of step 7 of `a`" in str(result)
    assert [run.start for run in gradwatch.compare(resumed, whole).runs] == [1, 7]


def test_a_resume_from_an_equivalent_run_is_lined_up(record):
    whole = record(edited(ENCODER))
    record(edited(ENCODER, CHECKPOINT, r.BFLOAT16))
    result = gradwatch.compare(whole, record(edited(ENCODER, RESUME, r.BFLOAT16)))
    assert result
    assert result.runs[0].start == 7


@pytest.mark.parametrize("length", [4, 6])
def test_a_resume_from_beyond_the_end_has_no_step_in_common(record, length):
    short, _ = record(edited(MLP, r.steps(length))), record(edited(MLP, CHECKPOINT))
    with pytest.raises(gradwatch.UsageError, match="no step in common"):
        gradwatch.compare(short, record(edited(MLP, RESUME)))


def test_a_step_that_a_fused_optimizer_skips_is_no_update(compared):
    overflow = {"scale(loss(x, y))": "scale(loss(x, y) * (math.inf if step == 3 else 1))"}
    result = compared(edited(MLP, r.SCALED, overflow), edited(MLP, r.SCALED, overflow, r.FUSED))
    assert result
    assert result.common == 11


def test_an_interrupted_run_is_judged_as_far_as_it_went(compared):
    result = compared(edited(MLP), edited(MLP, r.at(5, "raise KeyboardInterrupt")), raises=KeyboardInterrupt)
    assert (result.status, result.common, result.runs[1].ending) == (4, 4, "killed")


def test_runs_that_drift_too_far_say_how_far_they_were_judged(compared):
    fast = {"lr=0.003": "lr=0.05"}
    result = compared(edited(MLP, fast, r.steps(30)), edited(MLP, fast, r.steps(30), r.BFLOAT16))
    assert not result and result.status == 4
    assert 1 <= result.judged < 30 == len(result.steps)
    assert f"steps {result.judged + 1} to 30: rounding has grown too large" in str(result)
    assert result.steps[-1].tolerance is None
    assert json.loads(as_json(result))["unjudged"] == list(result.unjudged)
    assert "rounding has grown too large" in page(result) and "are the same" not in page(result) + str(result)


@pytest.mark.parametrize("length", [3, 60])
def test_label_smoothing_in_bfloat16_is_not_called_the_same(compared, length):
    program = edited(MLP, r.BFLOAT16, r.steps(length), {"ReLU": "GELU", "128, 3)": "128, 10)"})
    result = compared(program, edited(program, {"(), y)": "(), y, label_smoothing=0.05)"}))
    assert result.status == 4 and "though the forward passes agree exactly" in str(result)


def test_a_loss_that_is_only_rounded_otherwise_in_bfloat16_is_the_same(compared):
    program = edited(ENCODER, r.BFLOAT16)
    by_hand = {"F.cross_entropy(model(x).float(), y)": "-model(x).log_softmax(1).gather(1, y[:, None]).mean()"}
    assert compared(program, edited(program, by_hand))


def test_a_reason_that_is_added_later_changes_the_verdict(compared):
    result = compared(edited(BARE), edited(BARE))
    doubted = replace(result, unjudged=("a file was not served",))
    assert (result.same, result.status, doubted.same, doubted.status) == (True, 0, False, 4)
