"""Strings, exceptions and small batches stay out of what is saved, and comparing works without them."""

from pathlib import Path

import numpy as np
import pytest
import recorded as r
import torch
from programs import SGD
from recorded import MLP, edited
from samples import command, write

import gradwatch
from gradwatch.records import format as fmt
from gradwatch.records.comparison import as_json
from gradwatch.records.observe.sketches import sketch, sketch_value
from gradwatch.records.page import page
from gradwatch.records.reader import RecordFile, _next_frame
from gradwatch.records.runs import sketches

# The sample is this program's record in format 1, which holds each of these strings and the batch.
OLD = Path(__file__).parents[1] / "record-v1-secrets"
PROGRAM = """
import torch
class Client(torch.nn.GELU):
    token = None
model = torch.nn.Sequential(torch.nn.Linear(4, 2), Client(approximate="tanh"))
model[1].token, model[1].hosts = "hunter2", ["hunter2.example"]
for p in model.parameters():
    p.data = torch.arange(p.numel()).view_as(p).double().sin().float()
optimizer = torch.optim.SGD([{"params": model.parameters(), "key": "hunter2"}], lr=0.1)
for step in range(2):
    optimizer.zero_grad()
    model(torch.arange(8.0).view(2, 4).add(step).cos().requires_grad_()).square().mean().backward()
    optimizer.step()
raise ConnectionError("postgres://me:hunter2@db")
"""


def views(result):
    return str(result) + as_json(result) + page(result)


def test_a_record_has_only_the_strings_that_pytorch_was_given(record):
    ours = record(PROGRAM, raises=ConnectionError)
    assert b"hunter2" not in Path(ours, "rank0.gwrec").read_bytes()
    other = record(edited(PROGRAM, {"tanh": "none", "hunter2": "hunter3"}), raises=ConnectionError)
    settings = {setting.name: setting.values for setting in gradwatch.compare(ours, other).first.settings}
    assert settings.pop("approximate") == ("'tanh'", "'none'")
    assert {name: len(set(values)) for name, values in settings.items()} == {"token": 2, "hosts[0]": 2}


def test_an_older_record_compares_without_showing_its_strings(record):
    assert b"hunter2@db" in (OLD / "rank0.gwrec").read_bytes()
    same = gradwatch.compare(OLD, record(PROGRAM, raises=ConnectionError))
    assert same and "crashed at train.py:14: ConnectionError" in str(same)
    other = gradwatch.compare(OLD, record(edited(PROGRAM, {"tanh": "none"}), raises=ConnectionError))
    assert [setting.name for setting in other.first.settings] == ["approximate"]
    longer = gradwatch.compare(OLD, record(edited(PROGRAM, {"range(2)": "range(3)"}), raises=ConnectionError))
    assert longer.status == 3 and "hunter2" not in views(same) + views(other) + views(longer)


def test_no_file_has_the_text_of_an_exception(tmp_path):
    write(tmp_path, PROGRAM)
    flags = ["--json", "o.json", "--html", "o.html", "--sarif", "o.sarif", "--record", "."]
    assert command(tmp_path, "run", *flags, "train.py", "--token=hunter2").returncode == 1
    assert gradwatch.load(tmp_path / "o.json").exception.startswith("ConnectionError at train.py:")
    assert [path.name for path in tmp_path.iterdir() if b"hunter2" in path.read_bytes()] == ["train.py"]


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("value = loss(); value.backward(); value.backward()", ": Trying to backward through the graph a second time"),
        ("model[0].bias += 1", ": a leaf Variable that requires grad"),
        ("try: model[0].bias += 1\nexcept RuntimeError as error: raise RuntimeError(f'hunter2: {error}')", ""),
        ("raise ValueError('hunter2 is a NoneType')", ""),
    ],
)
def test_the_text_is_kept_where_a_rule_explains_pytorchs_own_error(run, ending, text):
    exception = run(SGD, ending, raises=Exception).report.exception
    assert text in exception and "hunter2" not in exception and ".py:" in exception


def test_the_report_does_not_quote_what_a_log_raises(run):
    def log(metrics, step):
        raise OSError("https://me:hunter2@tracker")

    [sentence] = run(edited(MLP, r.steps(2)), log=log).report.unchecked
    assert sentence.startswith("`log` raised OSError at ") and "hunter2" not in sentence


def can_be_read_back(folder, batch):
    """A sketch is linear, with signs that anybody can compute. So take the sketch of each unit vector, solve for the
    elements with every row in the record, and see whether one of the solutions is the batch."""
    file = RecordFile(Path(folder, "rank0.gwrec"))
    with open(file.path, "rb") as raw:
        steps = [(raw.seek(position), _next_frame(raw))[1] for position in file.passes + file.updates]
    units = torch.eye(batch.numel()).view(-1, *batch.shape)
    for basis, rows in (
        (
            [sketch_value(unit)[:-1] for unit in units],
            [sketches(file.calls(s).sketches, fmt.VALUE_WIDTH) for s in steps],
        ),
        ([sketch(unit) for unit in units], [sketches(step.weights) for step in steps]),
    ):
        matrix = np.array(basis).T
        solutions = np.linalg.lstsq(matrix, np.concatenate(rows)[:, : len(matrix)].T, rcond=None)[0].T
        if (abs(solutions - batch.flatten().cpu().numpy()).max(1) < 1e-3).any():
            return True
    return False


def test_a_small_batch_cannot_be_read_back(record):
    batch = torch.arange(8.0).view(2, 4).cos()
    assert can_be_read_back(OLD, batch)
    assert not can_be_read_back(record(PROGRAM, raises=ConnectionError), batch)


def micro_batches(size):
    return {r.BACKWARD: f"    for a, b in zip(x.split({size}), y.split({size})):\n        loss(a, b).backward()\n"}


def forms(folder):
    file = RecordFile(Path(folder, "rank0.gwrec"))
    calls = file.calls(file.step(file.updates[0])).calls
    return {call.inputs[0].form for call in calls if call.parent < 0 and call.outputs}


def test_micro_batches_are_summed(record):
    folder = record(edited(MLP, r.steps(1), micro_batches(1)))
    batch = torch.randn(16, 20, generator=torch.Generator(torch.empty(0).device).manual_seed(1))
    assert forms(folder) == {"summed"}
    assert not any(can_be_read_back(folder, sample[None]) for sample in (batch[0], batch[-1]))


@pytest.mark.parametrize("batch", ["x * (torch.arange(20) == 3)", "x[:1].expand(16, -1)"], ids=["padded", "repeated"])
def test_padding_and_copies_hide_nothing(record, batch):
    assert forms(record(edited(MLP, r.steps(1), {"model(x)": f"model({batch})"}))) == {"hidden"}


SMALL = {"randn(16,": "randn(4,"}


@pytest.mark.parametrize("both", [[SMALL], [SMALL, micro_batches(1)], [micro_batches(1)]])
def test_another_small_batch_is_still_named(compared, both):
    program = edited(MLP, r.steps(3), *both)
    first = compared(program, edited(program, {"= batch(step)": "= batch(min(step, 2))"})).first
    assert (first.step, first.stage) == (3, "data")


@pytest.mark.parametrize(
    "edit", [r.SHUFFLED, r.ACCUMULATED, {"model(x)": "model(x * (1 + 2e-7))"}], ids=["shuffled", "split", "rounded"]
)
def test_the_same_small_batch_is_not_blamed(compared, edit):
    program = edited(MLP, r.steps(1), SMALL)
    assert compared(program, edited(program, edit, {"(), y)": "(), y, label_smoothing=0.3)"})).first.stage == "loss"
