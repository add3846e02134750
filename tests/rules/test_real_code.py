"""What is only a note, what must not be missed, and the words in which a cause is named."""

import pytest
from programs import MODEL, SGD, need_saved_tensors

from gradwatch.model.labels import summarise

LOOP = """
for step in range(12):
    optimizer.zero_grad()
    ({loss}).backward()
    optimizer.step()
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
TARGET = "(model(x) - target(x) - y).square().mean()"
SPARE = "model[0].spare = nn.Linear(4, 1)"
BUFFER = "model.register_buffer('z', torch.zeros((), requires_grad=True))"


def loop(loss="loss()"):
    return LOOP.format(loss=loss)


def said(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


@pytest.mark.parametrize(
    ("setup", "loss", "expected"),
    [
        (SPARE, "loss()", ("missing-grad", "note")),
        (SPARE, "(model[0].spare(x), loss())[1]", ("missing-grad", "note")),
        (SPARE, "(model(x) * model[0].spare(x).detach()).mean()", ("missing-grad", "warning")),
        (BUFFER, "loss() + model.z", ("unoptimized-param", "note")),
        ("import copy; target = copy.deepcopy(model)", TARGET, ("unoptimized-param", "note")),
        ("target = nn.Linear(4, 1)", TARGET, ("unoptimized-param", "warning")),
        ("", "model(torch.zeros(16, 4)).sub(y).square().mean()", ("dead-grad", "note")),
        ("", "model(x.abs() // 255).sub(y).square().mean()", ("dead-grad", "warning")),
        ("", "loss() * 0", ("dead-grad", "error")),
        ("", "torch.ones(1, requires_grad=True).sum()", ("missing-grad", "error")),
    ],
)
def test_severities(run, setup, loss, expected):
    if "255" in loss:
        need_saved_tensors()
    assert said(run(MODEL, setup, OPTIMIZER, loop(loss))) == [expected]


def test_notes_of_one_kind_make_one_entry(run):
    program = """
        model[0].spare, other = nn.Linear(1, 1), nn.ModuleList([nn.Linear(1, 2), nn.Linear(3, 3)])
        optimizers = torch.optim.SGD(model.parameters(), lr=0.01), torch.optim.SGD(other.parameters(), lr=0.01)
        for _ in range(6):
            other[0](model(x)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """
    [note] = run(MODEL, program).report.findings
    assert (note.severity, len(note.tensors)) == ("note", 4)


@pytest.mark.parametrize(("second", "severity"), [("total", "note"), ("head(model(x)).abs().sum()", "warning")])
def test_a_leak_is_a_warning_only_if_it_turns_the_gradient(run, second, severity):
    program = f"""
        head = nn.Linear(1, 1)
        other = torch.optim.SGD(head.parameters(), lr=0.01)
        for _ in range(8):
            total = (head(model(x)) - y).square().mean()
            optimizer.zero_grad()
            total.backward(retain_graph=True)
            other.zero_grad()
            ({second}).backward()
            optimizer.step()
            other.step()
    """
    assert [finding for finding in said(run(SGD, program)) if finding[0] == "leaked-grad"] == [
        ("leaked-grad", severity)
    ]


def test_a_caught_error_in_a_program_that_trains_is_silent(run):
    attempt = "out = model(x).sum()\nout.backward()\ntry: out.backward()\nexcept RuntimeError: optimizer.step()"
    assert said(run(SGD, attempt, loop())) == []


def test_a_rate_of_zero_for_the_whole_run_is_an_error(run):
    assert said(run(SGD.replace("0.01", "0"), loop())) == [("lost-update", "error")]


def test_an_empty_optimizer_is_an_error(run):
    setup = "model.requires_grad_(False); x.requires_grad_()\noptimizer = torch.optim.SGD([dict(params=[])], lr=1)"
    finding = run(MODEL, setup, loop()).only("missing-step")
    assert finding.severity == "error" and "nothing trains" in finding.message and "SGD" in finding.location.source


@pytest.mark.parametrize(
    ("write", "rules"),
    [
        ("p.copy_(mean)", ["lost-update"]),
        ("kept = p.clone(); p.copy_(mean); p.copy_(kept)", []),
        ("p.copy_(start.lerp_(p, 0.1))", []),
    ],
    ids=["average", "swapped back", "reptile"],
)
def test_weights_that_are_set_back_each_epoch(run, write, rules):
    program = f"""
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        means, starts = ([p.detach().clone() for p in model.parameters()] for _ in range(2))
        for step in range(1, 161):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            with torch.no_grad():
                for p, mean, start in zip(model.parameters(), means, starts):
                    mean.lerp_(p, 0.01)
                    if step % 25 == 0: {write}
    """
    outcome = run(MODEL, program)
    assert outcome.rules == rules and all(write in finding.location.source for finding in outcome.report.findings)


@pytest.mark.parametrize(("kept", "severity"), [("model[0]", "warning"), ("model[2]", "note")])
def test_a_tensor_that_a_rebuilt_optimizer_drops(run, kept, severity):
    outcome = run(SGD, loop(), f"optimizer = torch.optim.SGD({kept}.parameters(), lr=0.01)", loop())
    assert said(outcome) == [("unoptimized-param", severity)] and outcome.report.findings[0].first_step == 13


def test_a_constant_term_at_a_second_backward_site(run):
    program = """
        critic = nn.Linear(1, 1)
        other = torch.optim.SGD(critic.parameters(), lr=0.01)
        for _ in range(8):
            score = critic(model(x))
            optimizer.zero_grad()
            score.square().mean().backward()
            optimizer.step()
            on_fakes = score.detach().square().mean()
            other.zero_grad()
            (critic(y).square().mean() + on_fakes).backward()
            other.step()
    """
    finding = run(SGD, program).only("constant-term")
    assert "detach" in finding.location.source and finding.tensors == ("critic.weight", "critic.bias")


def test_a_late_clip_through_clip_grads_with_norm(run):
    late = "    nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, torch.tensor(9.0))"
    assert run(SGD, loop() + late).only("misplaced-clip").location.source == late.strip()


CHECKPOINT = """
from torch.utils.checkpoint import checkpoint
def first(): return checkpoint(model[0], x, use_reentrant=True)
"""
CUSTOM = """
class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    @staticmethod
    def backward(ctx, grad):
        return None
"""
DEAD = """
mid = model[1] = nn.Linear(8, 8)
model[0].bias.data -= 99
mid.bias.data -= 99
def first(): return model[0](x).relu()
"""


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("setup", "loss", "blamed", "words"),
    [
        (CHECKPOINT, "model[2](first()).sum()", "def first()", "reentrant checkpoint"),
        (CUSTOM, "model[2](Stop.apply(model[0](x))).sum()", "return None", "custom `backward`"),
        (DEAD, "(model[2](mid(first()).relu()) - y).square().mean()", "def first()", "exactly zero"),
    ],
    ids=["checkpoint", "custom backward", "dead relus"],
)
def test_the_cause_is_blamed(run, setup, loss, blamed, words):
    if setup is DEAD:
        need_saved_tensors()
    [finding] = run(MODEL, setup, OPTIMIZER, loop(loss)).report.findings
    assert finding.location.source.startswith(blamed) and words in finding.message


def test_a_layer_with_no_variable_is_named_by_the_line_that_made_it(run):
    program = "def forward():\n  pool = nn.Linear(1, 1)\n  return pool(model(x)).sum()"
    assert run(SGD, program, loop("forward()")).only("unoptimized-param").tensors == ("pool.weight", "pool.bias")


def test_activations_are_not_counted_as_checked_tensors(run):
    assert run(SGD, loop("model(x.clone().requires_grad_()).sum()")).report.tensor_count == 4


def test_no_name_leads_through_a_librarys_private_attributes(run):
    program = """
        import torch
        from torch import nn
        holder = torch.utils.data.Dataset()
        holder._inner = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(holder._inner.parameters(), lr=0.01)
        for _ in range(3):
            holder._inner(torch.ones(2)).backward()
            optimizer.step()
    """
    assert run(program).only("stale-grad").tensors == ("Linear.weight", "Linear.bias")


def test_a_glob_covers_only_the_tensors_meant():
    parts = ("norm1.weight", "norm2.weight", "mlp.weight", "mlp.bias")
    known = [f"model.blocks.{index}.{part}" for index in range(4) for part in parts] + ["model.norm.weight"]
    norms = [name for name in known if "norm" in name]
    globs = "`model.blocks.*.norm1.weight`, `model.blocks.*.norm2.weight`, `model.norm.weight`"
    assert summarise(norms, known) == f"{globs} (9 tensors)"
    assert summarise(known, known) == "`model.*` (17 tensors)"
    assert summarise([name for name in known if "mlp" in name], known) == "`model.blocks.*.mlp.*` (8 tensors)"
