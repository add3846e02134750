"""Evaluations, saved weights, labels, the terms of a loss, and noise that is no difference."""

from pathlib import Path

import numpy as np
import pytest
import recorded as r
from programs import need_saved_tensors
from recorded import CONVNET, ENCODER, MLP, edited

import gradwatch
from gradwatch.records.reader import RecordFile
from gradwatch.records.text import describe

EVALUATE = """\
def evaluate(size=16, first=100):
    model.eval()
    with torch.no_grad():
        for rows in torch.cat([batch(first + n)[0] for n in range(4)]).split(size):
            model(rows)
    model.train()
"""
EVALUATED = {r.START: EVALUATE + r.START, r.STEP: r.STEP + "    if step % 6 == 0:\n        evaluate()\n"}
SAVED = {r.STEP: r.STEP + "    if step == 12:\n        torch.save(model.state_dict(), 'model.pt')\n"}
PENALTY = {
    "    return F.cross_entropy(model(x).float(), y)": """\
    logits = model(x).float()
    fit = F.cross_entropy(logits, y)
    penalty = logits.square().mean()
    return fit + 0.1 * penalty"""
}
KEYWORD = {
    "optimizer = ": "class Net(nn.Sequential):\n    def forward(self, x, mask):\n"
    "        return super().forward(x * mask)\nmodel = Net(*model)\noptimizer = ",
    "model(x)": "model(x, mask=x > 0)",
}
LBFGS = {
    "Adam(model.parameters(), lr=0.003": "LBFGS(model.parameters(), lr=0.1, max_iter=3",
    r.BACKWARD: "",
    r.STEP: "    optimizer.step(lambda: (optimizer.zero_grad(), (v := loss(x, y)).backward(), v.detach())[2])\n",
}
EMPTY = {"model.state_dict(), 'model": "{}, 'model"}
STALE = {r.START: "best = copy.deepcopy(model.state_dict())\n" + r.START, "save(model.state_dict()": "save(best"}
NAN = {"(), y)": "(), y) + (math.nan if step > 3 else 0)"}
ROLLED = {"loss(x, y).b": "loss(x, y.roll(1)).b"}
DIFFERENT = {
    # name: the program, edits of both runs, edits of the second, and the step, stage and some words
    "other-rows": (MLP, [EVALUATED], [{"first=100": "first=101"}], 6, "evaluation", "after step 6, in the evaluation"),
    "last-rows": (MLP, [EVALUATED], [{"range(4)": "range(4 - step // 12)"}], 12, "evaluation", "64 in `a`, 48 in `b`"),
    "training-mode": (CONVNET, [EVALUATED], [{"    model.eval()\n": ""}], 6, "evaluation", "False in `a`, True in `b`"),
    "with-autograd": (
        MLP, [EVALUATED], [{"no_grad": "enable_grad", "model(rows)": "model(2 * rows)"}], 6, "evaluation", "`model`"
    ),
    "saved-empty": (MLP, [SAVED], [EMPTY], 12, "saved", "`b` saves no weights"),
    "saved-stale": (MLP, [SAVED], [STALE, r.ACCUMULATED], 12, "saved", "the saved `model.0.weight`"),
    "nan-loss": (MLP, [], [NAN], 4, "loss", "in `b` it is NaN"),
    "constant": (MLP, [], [{"(), y)": "(), y) + 1"}], 1, "loss", "the loss, "),
    "one-average": (MLP, [], [r.AVERAGED], 2, "weights", "an average that only `b` updates"),
    "idle-average": (MLP, [r.AVERAGED], [{"detach(), 0.1": "detach(), 0.0"}], 2, "weights", "`average."),
    "labels": (MLP, [], [ROLLED], 1, "data", "the labels"),
    "labels-in-bfloat16": (MLP, [r.BFLOAT16], [ROLLED], 1, "data", "the labels"),
    "term": (MLP, [PENALTY], [{"0.1 * pen": "0.2 * pen"}], 1, "loss", "penalty = logits.square().mean()"),
    "lost-term": (MLP, [PENALTY], [{" + 0.1 * penalty": ""}], 1, "loss", "only `a` has the term at program0.py:"),
    "keyword": (MLP, [KEYWORD], [{"x > 0": "x > 1"}], 1, "data", "the input `mask` of `model`"),
    "times": (MLP, [], [{"(), y)": "(), y) * 8"}], 1, "loss", "8 times larger in `b`"),
    "closure": (MLP, [LBFGS, r.steps(2)], [{"(), y)": "(), y, label_smoothing=0.1)"}], 1, "loss", "formula"),
    "closure-lr": (MLP, [LBFGS, r.steps(2)], [{"lr=0.1": "lr=0.2"}], 1, "update", "0.1 in `a`, 0.2 in `b`"),
}  # fmt: skip


@pytest.mark.parametrize("name", DIFFERENT)
def test_the_difference_is_named(compared, name):
    if name.startswith("labels"):
        need_saved_tensors()
    program, both, edits, step, stage, words = DIFFERENT[name]
    result = compared(edited(program, *both), edited(program, *both, *edits))
    assert result.first and (result.first.step, result.first.stage) == (step, stage), result
    assert words in str(result)


@pytest.mark.parametrize(
    ("program", "edits"),
    [(MLP, [{"size=16": "size=5"}]), (CONVNET, [r.SHUFFLED]), (ENCODER, [r.ACCUMULATED, {"model": "net"}])],
    ids=["other-batches", "statistics", "renamed"],
)
def test_equivalent_evaluations_and_saves_are_the_same(compared, program, edits):
    result = compared(edited(program, EVALUATED, SAVED), edited(program, EVALUATED, SAVED, *edits))
    assert (result.same, result.evaluations, result.saves, result.notes) == (True, 2, 1, ()), result


def test_what_only_one_run_makes_is_a_note(compared):
    more = {"        evaluate()\n": "        evaluate(first=7)\n        evaluate()\n"}
    result = compared(edited(MLP, EVALUATED), edited(MLP, EVALUATED, more, SAVED))
    assert result and "only `b` evaluates `model`" in result.notes[0] and "only `b` saves" in result.notes[1]


def test_the_same_says_what_neither_run_reached(compared):
    program = edited(MLP, EVALUATED, SAVED, r.at(3, "raise ValueError"))
    assert "evaluations and saves: neither run got that far" in str(compared(program, program, raises=ValueError))


def test_saved_samples_and_their_names_stay_out_of_the_record(record):
    saved = {
        "model.state_dict(), 'model": "{'patient': x, 'labels': y, 'scores': x[0, :3], **model.state_dict()}, 'smith"
    }
    path = Path(record(edited(MLP, SAVED, saved)), "rank0.gwrec")
    [save] = RecordFile(path).end.evaluations_and_saves.saves
    assert [tensor.name.rpartition(".")[2] for tensor in save.tensors] == ["weight", "bias"] * 3
    assert b"patient" not in path.read_bytes().replace(save.line.source.encode(), b"")


def test_a_small_evaluation_keeps_only_a_norm(record):
    path = Path(record(edited(MLP, EVALUATED, {"range(4)": "range(1)"})), "rank0.gwrec")
    [total] = RecordFile(path).end.evaluations_and_saves.evaluations[0].outputs
    assert total.sketch == b"" and np.isfinite(total.norm)


@pytest.mark.parametrize("first", [1, 5])
def test_a_last_bit_in_bfloat16_is_no_difference_whenever_it_begins(compared, first):
    noise = (
        f"    out = model(x)\n    if step >= {first}:\n        out.register_hook(flip)\n    return F.cross_entropy(out"
    )
    flip = "def flip(grad):\n    return (grad.view(torch.int16) ^ (grad > 0)).view(grad.dtype)\n"
    program = edited(ENCODER, r.BFLOAT16, r.steps(7))
    result = compared(program, edited(program, {"    return F.cross_entropy(model(x)": noise, r.START: flip + r.START}))
    assert result.first is None and result.steps[first - 1].gradient > 1e-3


ATTENTION = """
import torch
from torch import nn
torch.manual_seed(0)
layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))
optimizer = torch.optim.AdamW(layers.parameters())
for _ in range(5):
    x = torch.randn(4, 6, 8)
    q, k, v = (layer(x) for layer in layers)
    optimizer.zero_grad()
    nn.functional.scaled_dot_product_attention(q, k, v).square().mean().backward()
    optimizer.step()
"""
FUSED = {"8, bias=False) for _ in range(3)": "24, bias=False) for _ in range(1)"}
FUSED["(layer(x) for layer in layers)"] = "layers[0](x).chunk(3, -1)"


def test_tensors_that_cannot_be_matched_are_judged_by_the_loss(record):
    split = record(ATTENTION)
    right = gradwatch.compare(split, record(edited(ATTENTION, FUSED)))
    wrong = gradwatch.compare(split, record(edited(ATTENTION, FUSED, {"q, k, v =": "q, v, k ="})))
    assert right and "judged by the outputs and the losses" in right.notes[0]
    assert (wrong.first.step, wrong.first.stage) == (1, "loss")


def test_the_text_keeps_to_a_width(compared):
    result = compared(edited(MLP), edited(MLP, r.ACCUMULATED, {"b) / 4)": "b))"}))
    assert max(map(len, describe(result, 44).splitlines())) <= 44 < max(map(len, str(result).splitlines()))


def test_a_module_call_that_raises_does_not_hide_the_next_evaluation(compared):
    failing = "        try:\n            model(x[:, :2])\n        except RuntimeError:\n            evaluate()\n"
    program = edited(MLP, EVALUATED, {"        evaluate()\n": failing})
    result = compared(program, program)
    assert (result.same, result.evaluations) == (True, 2)
