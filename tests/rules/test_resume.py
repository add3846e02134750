"""`partial-resume`: each part of a checkpoint left out or lost again, and the ways of resuming that are right."""

import sys

import pytest

FIRST_RUN = """
import copy, io, warnings
import torch
from torch import nn
from torch.optim import lr_scheduler as schedules
warnings.simplefilter("ignore")
torch.manual_seed(0)
x, y = torch.randn(16, 8), torch.randn(16, 4)
def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
def adam():
    return torch.optim.Adam(model.parameters(), lr=0.01)
def cosine(**options):
    return schedules.CosineAnnealingLR(optimizer, 20, **options)
def train(tick=lambda step: schedule.step()):
    for step in range(10):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        tick(step)
def save():
    file = io.BytesIO()
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
    file.seek(0)
    return torch.load(file)
model = network()
optimizer = adam()
schedule = cosine()
train()
saved = save()
model = network()
"""
WEIGHTS = 'model.load_state_dict(saved["model"])'
BUILD = "optimizer = adam(); schedule = cosine()"
OPTIMIZER = 'optimizer.load_state_dict(saved["optimizer"])'
SCHEDULE = 'schedule.load_state_dict(saved["schedule"])'
PREFIXED = 'model.load_state_dict({"module." + k: v for k, v in saved["model"].items()}, strict=False)'
RESET = "model[0].reset_parameters(); model[2].reset_parameters()"

FAULTS = {
    "no scheduler": ("starts again", WEIGHTS, BUILD, OPTIMIZER),
    "no scheduler, made last": ("starts again", WEIGHTS, "optimizer = adam()", OPTIMIZER, "schedule = cosine()"),
    "no optimizer": ("optimizer's state is not loaded", WEIGHTS, BUILD, SCHEDULE),
    "no weights": ("do not have the checkpoint's values", BUILD, OPTIMIZER, SCHEDULE),
    "weights in a copy": ("checkpoint's values", WEIGHTS.replace("model.", "network()."), BUILD, OPTIMIZER, SCHEDULE),
    "keys with a prefix": ("keys do not match", PREFIXED, BUILD),
    "keys filtered out": (
        "keys do not match",
        'saved["model"] = {"module." + k: v for k, v in saved["model"].items()}',
        'file = io.BytesIO(); torch.save(saved["model"], file); file.seek(0); found = torch.load(file)',
        "own = model.state_dict(); own.update({k: v for k, v in found.items() if k in own})",
        "model.load_state_dict(own)",
        BUILD,
    ),
    "the whole checkpoint as weights": ("keys do not match", "model.load_state_dict(saved, strict=False)", BUILD),
    "initialised after the load": ("overwritten before", WEIGHTS, RESET, BUILD),
    "initialised after an assigning load": ("overwritten before", WEIGHTS[:-1] + ", assign=True)", RESET, BUILD),
    "layers replaced": ("were replaced", WEIGHTS, "model[0], model[2] = nn.Linear(8, 8), nn.Linear(8, 4)", BUILD),
    "optimizer built again": ("replaced by a new one", WEIGHTS, BUILD, OPTIMIZER, SCHEDULE, BUILD),
    "scheduler made after the load": (
        "rate is overwritten",
        WEIGHTS,
        "optimizer = adam()",
        OPTIMIZER,
        "schedule = schedules.SequentialLR(optimizer, [cosine(), cosine()], [20])",
        "position = {name: saved['schedule'][name] for name in ('last_epoch', '_last_lr')}",
        "schedule.load_state_dict(schedule.state_dict() | position)",
    ),
    "rate of a stateless optimizer": (
        "optimizer's learning rate is not",
        WEIGHTS,
        "optimizer = torch.optim.SGD(model.parameters(), lr=0.01); schedule = cosine()",
        SCHEDULE,
    ),
}
RIGHT = {
    "an assigning load": (WEIGHTS[:-1] + ", assign=True)", BUILD, OPTIMIZER, SCHEDULE),
    "everything": (WEIGHTS, BUILD, OPTIMIZER, SCHEDULE),
    "weights by hand": (
        'for p, value in zip(model.parameters(), saved["model"].values()): p.data.copy_(value.half())',
        *(BUILD, OPTIMIZER, SCHEDULE),
    ),
    "a second try at the keys": (PREFIXED, WEIGHTS, BUILD, OPTIMIZER, SCHEDULE),
    "last_epoch": (WEIGHTS, "optimizer = adam()", OPTIMIZER, "schedule = cosine(last_epoch=9)"),
    "stepped forward": (WEIGHTS, BUILD, OPTIMIZER, "for _ in range(10): schedule.step()"),
    "given the epoch": (WEIGHTS, BUILD, OPTIMIZER, "train(lambda step: schedule.step(10 + step)); train = int"),
    "a warm restart": (WEIGHTS, BUILD, OPTIMIZER, "optimizer.param_groups[0]['lr'] = 0.002"),
    "a decay with no memory": (
        WEIGHTS,
        "optimizer = adam()",
        OPTIMIZER,
        "schedule = schedules.ExponentialLR(optimizer, 0.9)",
    ),
    "the rest of the cosine": (
        WEIGHTS,
        "optimizer = adam()",
        OPTIMIZER,
        "schedule = schedules.CosineAnnealingLR(optimizer, 10)",
    ),
    "a cool-down": (WEIGHTS, "optimizer = adam()", OPTIMIZER, "schedule = schedules.LinearLR(optimizer, 1.0, 0.1, 10)"),
    "a new head": (WEIGHTS, "model[2] = nn.Linear(8, 4)", BUILD),
    "its own state loaded back": (BUILD, "optimizer.load_state_dict(optimizer.state_dict())"),
    "the next fold": (BUILD, "train()", WEIGHTS, RESET, BUILD),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults(run, name):
    words, *lines = FAULTS[name]
    finding = run(FIRST_RUN, *lines, "train()").only("partial-resume")
    assert words in finding.message and finding.evidence


@pytest.mark.parametrize("name", RIGHT)
def test_look_alikes(run, name):
    assert run(FIRST_RUN, *RIGHT[name], "train()").report.findings == []


def test_weights_alone_from_a_full_checkpoint_are_a_note(run):
    (finding,) = run(FIRST_RUN, WEIGHTS, BUILD, "train()").report.findings
    assert (finding.rule, finding.severity, finding.location.source) == (
        "partial-resume",
        "note",
        "return torch.load(file)",
    )


@pytest.mark.parametrize("copies", [False, True])
def test_a_checkpoint_in_two_files(run, monkeypatch, copies):
    monkeypatch.delitem(sys.modules, "safetensors", raising=False)  # which could have read the weights unseen
    program = f"""
        def through_file(content):
            file = io.BytesIO()
            torch.save(content, file)
            file.seek(0)
            return torch.load(file)
        optimizer.load_state_dict(through_file(parts["optimizer"]))
        schedule.load_state_dict(through_file(parts["schedule"]))
        for p, value in zip(model.parameters(), through_file(parts["model"]).values()) if {copies} else ():
            p.data.copy_(value)
        train()
    """
    first = FIRST_RUN.replace("saved = save()", "parts = {name: globals()[name].state_dict() for name in NAMES}")
    outcome = run("NAMES = 'model', 'optimizer', 'schedule'", first, BUILD, program)
    assert outcome.rules == ["partial-resume"] * (not copies)


def test_one_of_two_optimizers_is_left_out(run):
    program = """
        other = nn.Linear(8, 4)
        other.load_state_dict({name: saved["model"][f"2.{name}"] for name in ("weight", "bias")})
        second = torch.optim.Adam(other.parameters())
        def both(step):
            second.zero_grad()
            other(x).square().mean().backward()
            second.step()
            schedule.step()
        train(both)
    """
    finding = run(FIRST_RUN, WEIGHTS, BUILD, OPTIMIZER, SCHEDULE, program).only("partial-resume")
    assert finding.location.source.startswith("second =")


def test_looking_at_a_checkpoint_runs_no_method_of_its_keys(run, capsys):
    program = """
        class Key:
            def __str__(self):
                print("the program's own code")
                return "weight"
        import sys, types
        sys.modules["keys_of_a_checkpoint"] = types.SimpleNamespace(Key=Key)
        Key.__module__ = "keys_of_a_checkpoint"
        file = io.BytesIO()
        torch.save({Key(): torch.ones(2)}, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=False)
        del sys.modules["keys_of_a_checkpoint"]
    """
    assert len(run(FIRST_RUN, program).variables["loaded"]) == 1
    assert capsys.readouterr().out == ""
