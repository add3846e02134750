"""Runs that part, and what is said about where."""

import json

import pytest
import recorded as r
from recorded import BARE, CONVNET, ENCODER, LORA, MLP, RECURRENT, edited

import gradwatch
from gradwatch.records.comparison import as_json

pytestmark = pytest.mark.slow

HOOK = "model[2].weight.register_hook(lambda grad: {})\n"
SIDE_TASK = {
    "optimizer = ": "model[1].side = nn.Linear(20, 8)\noptimizer = ",
    ".float(), y)": ".float(), y) + 1e-9 * model[1].side(x).float().square().mean()",
}
CASES = {
    # name: the program, edits of both runs, edits of the second, and the step, stage, first name and some words
    "seed": (MLP, [], [{"manual_seed(SEED)": "manual_seed(9)"}], 1, "weights", "model.0.weight", "0 in `a` and 9"),
    "width": (MLP, [], [{"128": "96"}], 1, "weights", None, "different weights"),
    "extra-layer": (MLP, [], [{"128, 3))": "128, 3), nn.PReLU())"}], 1, "weights", "model.5.weight", "no such tensor"),
    "decayed-by-hand": (
        MLP,
        [],
        [r.ACCUMULATED, r.at(9, "model[2].bias.data *= 0.99")],
        9,
        "weights",
        "model.2.bias",
        "0.99 times",
    ),
    "average": (
        MLP,
        [r.AVERAGED],
        [r.ACCUMULATED, {"detach(), 0.1": "detach(), 0.2"}],
        2,
        "weights",
        None,
        "`average.",
    ),
    "statistics": (
        CONVNET,
        [],
        [r.at(4, "model(torch.ones(2, *SHAPE)).detach(); torch.no_grad()(model)(x)")],
        5,
        "weights",
        None,
        "running_",
    ),
    "momentum": (CONVNET, [], [{"2d(16)": "2d(16, momentum=0.2)"}], 2, "weights", None, "running_"),
    "batch": (
        MLP,
        [],
        [{"= batch(step)": "= batch(min(step, 7))"}, r.ACCUMULATED],
        8,
        "data",
        "model",
        "input of `model`",
    ),
    "batch-size": (
        MLP,
        [],
        [{"loss(x, y).b": "loss(x[:8], y[:8]).b"}],
        1,
        "data",
        "model",
        "16x20 in `a`, 8x20 in `b`",
    ),
    "window-too-short": (MLP, [], [r.ACCUMULATED, {"x.chunk(4),": "x.chunk(4)[:3],"}], 1, "data", "model", "12x20"),
    "scaled-input": (MLP, [], [{"model(x)": "model(x * 255)"}], 1, "data", "model", "255 times"),
    "slope": (
        MLP,
        [],
        [r.SHUFFLED, {"nn.ReLU(), nn.Linear(128, 3": "nn.LeakyReLU(), nn.Linear(128, 3"}],
        1,
        "forward",
        "model.3",
        "'LeakyReLU'",
    ),
    "adapter-scale": (LORA, [], [r.ACCUMULATED, {", 2.0": ", 1.0"}], 1, "gradient", "model.2.up.weight", "0.5 times"),
    "epsilon-in-bfloat16": (
        ENCODER,
        [r.BFLOAT16],
        [{"dropout=": "layer_norm_eps=0.02, dropout="}],
        1,
        "forward",
        "model.0.norm1",
        "1e-05 in `a`, 0.02 in `b`",
    ),
    "renamed-and-changed": (
        ENCODER,
        [],
        [{"model": "net", "dropout=": "layer_norm_eps=0.02, dropout="}],
        1,
        "forward",
        "model.0.norm1",
        "eps",
    ),
    "small-batches-in-batchnorm": (CONVNET, [], [r.ACCUMULATED], 1, "forward", "model.0.1", "output of"),
    "state-dropped": (
        RECURRENT,
        [],
        [{"(item, state)": "(item, state and (state[0], 0 * state[1]))"}],
        1,
        "forward",
        "model",
        "input 3 of `model.cell`",
    ),
    "late-in-bfloat16": (
        MLP,
        [r.BFLOAT16],
        [{"(), y)": "(), y, label_smoothing=0.02 * (step > 6))"}],
        7,
        "loss",
        "loss",
        "formula",
    ),
    "summed-windows": (MLP, [], [r.ACCUMULATED, {"b) / 4)": "b))"}], 1, "loss", "loss", "4 times"),
    "flipped": (MLP, [], [{"loss(x, y).b": "(-loss(x, y)).b"}], 1, "loss", "loss", "a flipped sign"),
    "loss-module": (
        MLP,
        [{"F.cross_entropy": "nn.CrossEntropyLoss()"}],
        [{"Loss()": "Loss(reduction='sum')"}],
        1,
        "loss",
        "CrossEntropyLoss",
        "'sum' in `b`",
    ),
    "never-cleared": (
        MLP,
        [],
        [{"    optimizer.zero_grad()\n": ""}],
        2,
        "gradient",
        "model.4.bias",
        "last step's gradient is added",
    ),
    "small-term-halved": (MLP, [SIDE_TASK], [r.SHUFFLED, {"1e-9": "5e-10"}], 1, "gradient", None, "0.5 times"),
    "small-term-dropped": (MLP, [SIDE_TASK], [{"side(x)": "side(x).detach()"}], 1, "gradient", None, "no gradient"),
    "underflow": (
        MLP,
        [SIDE_TASK],
        [r.BFLOAT16, {"bfloat16": "float16"}],
        1,
        "gradient",
        "model.1.side.weight",
        "zeros",
    ),
    "frozen": (MLP, [], [r.at(3, "model[0].requires_grad_(False)")], 3, "gradient", "model.0.bias", "no gradient"),
    "one-tensor": (
        MLP,
        [],
        [r.SHUFFLED, {r.START: HOOK.format("grad * 1.01") + r.START}],
        1,
        "gradient",
        "model.2.weight",
        "1.01 times",
    ),
    "nan": (MLP, [], [{r.START: HOOK.format("grad / 0") + r.START}], 1, "gradient", "model.2.weight", "NaN"),
    "detached-state": (
        RECURRENT,
        [],
        [{"(item, state)": "(item, state and [s.detach() for s in state])"}],
        1,
        "gradient",
        None,
        "model.cell",
    ),
    "left-out": (MLP, [], [{"Adam(model.p": "Adam(model[2:].p"}], 1, "update", "model.0.weight", "does not train"),
    "rate": (ENCODER, [], [r.BFLOAT16, {"lr=0.003": "lr=0.002"}], 1, "update", None, "0.003 in `a`, 0.002 in `b`"),
    "betas": (
        ENCODER,
        [],
        [r.ACCUMULATED, {"lr=0.003": "lr=0.003, betas=(0.8, 0.999)"}],
        2,
        "update",
        None,
        "betas[0]",
    ),
    "state-lost": (
        ENCODER,
        [],
        [r.ACCUMULATED, r.at(8, "optimizer.state.clear()")],
        8,
        "update",
        None,
        "7 in `a`, 0 in `b`",
    ),
    "state-lost-in-bfloat16": (
        ENCODER,
        [],
        [r.BFLOAT16, r.at(5, "optimizer.state.clear()")],
        5,
        "update",
        None,
        "4 in `a`, 0 in `b`",
    ),
    "decay-coupled": (
        MLP,
        [{"lr=0.003": "lr=0.003, weight_decay=0.01"}],
        [{"Adam(": "AdamW("}, r.ACCUMULATED],
        1,
        "update",
        None,
        "'AdamW'",
    ),
    "rate-by-hand": (BARE, [], [{"b -= 0.2": "b -= 0.1"}], 1, "update", "b", "change of `b`"),
    "stops": (
        MLP,
        [],
        [{r.STEP: "    step < 6 and optimizer.step()\n"}],
        6,
        "update",
        None,
        "`b` ends after 5 updates",
    ),
    "never-steps": (MLP, [], [{r.STEP: ""}], 1, "update", None, "`b` ends after 0 updates"),
    "crash": (
        MLP,
        [],
        [r.at(4, "raise ValueError('no data')")],
        4,
        "update",
        None,
        "crashes after 3 updates: ValueError",
    ),
    "no-updates": (
        MLP,
        [{r.STEP: ""}],
        [{"    optimizer.zero_grad()\n": ""}],
        2,
        "gradient",
        None,
        "part at backward pass 2",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_difference_is_named(compared, name):
    program, both, edits, step, stage, first_name, words = CASES[name]
    result = compared(edited(program, *both), edited(program, *both, *edits), raises=ValueError)
    assert not result
    assert (result.first.step, result.first.stage) == (step, stage), result
    assert first_name is None or result.first.names[0] == first_name, result
    assert words in str(result)
    assert json.loads(as_json(result))["first"]["names"] == list(result.first.names)


def test_the_result_holds_lines_losses_and_sizes(compared):
    result = compared(edited(LORA), edited(LORA, {"nn.Tanh()": "nn.Softsign()"}, {"\nimport copy": "\n\nimport copy"}))
    assert result.first.names == ("model.1", "model")
    one, other = result.first.lines
    assert (one.file, other.file, other.line - one.line) == ("program0.py", "program1.py", 1)
    assert one.source == other.source == "return F.cross_entropy(model(x).float(), y)"
    assert [len(run.losses) for run in result.runs] == [12, 12]
    assert [step.step for step in result.steps] == list(range(1, 13))
    assert result.steps[0].weights == 0 < result.steps[1].weights
    assert result.steps[0].modules["model.0.down"] == 0 < result.steps[0].modules["model.0.up"]


def test_sizes_are_close_to_the_true_ones(record, run):
    one, other = edited(MLP, r.steps(1)), edited(MLP, r.steps(1), {"(), y)": "(), y, label_smoothing=0.1)"})
    first, second = (run(text).variables["model"][2].weight.grad for text in (one, other))
    true = ((first - second).norm() / max(first.norm(), second.norm())).item()
    assert gradwatch.compare(record(one), record(other)).steps[0].modules["model.2"] == pytest.approx(true, rel=0.3)


def test_names_stay_text(compared):
    named = {"optimizer = ": "model.add_module('[red]\\x1b[2J\\n', nn.Tanh())\noptimizer = "}
    text = str(compared(edited(MLP, named), edited(MLP, named, {"nn.Tanh()": "nn.Softsign()"})))
    assert "`model.[red]\\x1b[2J\\n`" in text
