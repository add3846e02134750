"""Severity follows the harm that was measured, advice is true, and counts are right."""

import pytest
from programs import MODEL, SGD, need_saved_tensors

LOOP = "for step in range({steps}):\n    optimizer.zero_grad()\n    {loss}.backward()\n    optimizer.step()\n"


def summary(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


@pytest.mark.parametrize(("weight", "severity"), [("0.01", "note"), ("0.0 if step < 40 else 5.0", "warning")])
def test_a_leak_is_sized_again_after_a_warm_up(run, weight, severity):
    program = f"""
        critic = nn.Linear(1, 1)
        for_critic = torch.optim.SGD(critic.parameters(), lr=0.001)
        for step in range(70):
            out = model(x)
            own, other = (out - y).square().mean() + 0.01 * critic(out).mean(), critic(out).square().mean()
            optimizer.zero_grad()
            own.backward(retain_graph=True)
            for_critic.zero_grad()
            (other * ({weight})).backward()
            optimizer.step()
            for_critic.step()
    """
    assert summary(run(SGD, program)) == [("leaked-grad", severity)]


@pytest.mark.parametrize(("start", "rules"), [(2.0, ["dead-grad"]), (0.5, [])])
def test_a_parameter_that_starts_outside_its_clamp(run, start, rules):
    gain = f"gain = nn.Parameter(torch.tensor({start})); optimizer.add_param_group({{'params': [gain]}})"
    assert run(SGD, gain, LOOP.format(steps=12, loss="(loss() * gain.clamp(0, 1))")).rules == rules


def test_a_micro_batch_that_is_left_over_in_each_epoch_is_a_note(run):
    program = """
        for epoch in range(4):
            optimizer.zero_grad()
            for batch in range(21):
                (loss() / 2).backward()
                if batch % 2:
                    optimizer.step()
                    optimizer.zero_grad()
    """
    assert summary(run(SGD, program)) == [("discarded-grad", "note")]


def test_an_optimizer_that_is_idle_while_another_trains_is_a_note(run):
    idle = "later = nn.Linear(1, 1); idle = torch.optim.SGD(later.parameters(), lr=0.1)"
    assert summary(run(SGD, idle, LOOP.format(steps=6, loss="idle.step(); loss()"))) == [("missing-grad", "note")]


BLOCK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.side, self.main = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 1)
    def forward(self, x):
        aside = self.side(x)
        return {result}
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
    def forward(self, x):
        return self.block(x)[0]
model = Outer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""


def test_a_layer_whose_output_dies_in_its_forward_is_a_warning_on_its_line(run):
    outcome = run(MODEL, BLOCK.format(result="self.main(x),"), LOOP.format(steps=6, loss="loss()"))
    assert outcome.only("missing-grad").location.source == "aside = self.side(x)"


def test_a_layer_whose_output_is_returned_and_not_needed_is_a_note(run):
    outcome = run(MODEL, BLOCK.format(result="self.main(x), aside"), LOOP.format(steps=6, loss="loss()"))
    assert summary(outcome) == [("missing-grad", "note")]


@pytest.mark.parametrize(
    ("check", "is_discarded"),
    [
        ("g = p.grad; assert g is not None", True),
        ("assert (g := p.grad) is not None and g.shape", True),
        ("g = p.grad; assert g is not None; norm = g.norm()", False),
    ],
)
def test_a_test_for_none_is_no_use_however_it_is_spelt(run, check, is_discarded):
    program = f"""
        def train():
            for step in range(5):
                loss().backward()
                for p in model.parameters():
                    {check}
                optimizer.zero_grad()
                optimizer.step()
        train()
    """
    assert ("discarded-grad" in run(SGD, program).rules) == is_discarded


def test_a_gradient_that_arrives_through_shared_memory_is_no_ghost(run):
    program = """
        w = nn.Parameter(torch.ones(4, 1))
        whole = nn.Parameter(w.data.view(-1))
        whole.grad = torch.zeros(4)
        w.grad = whole.grad.data.view(4, 1)
        optimizer = torch.optim.Adam([whole])
        for step in range(80):
            optimizer.zero_grad(set_to_none=False)
            (x @ w - y).square().mean().backward()
            optimizer.step()
    """
    assert run(MODEL, program).rules == []


def test_a_row_that_attends_to_nothing_is_not_cured_by_a_finite_mask(run):
    attention = "(model(x) @ model(x).T).masked_fill(torch.ones(16, 16).triu().bool(), -torch.inf).softmax(-1)"
    advice = run(SGD, LOOP.format(steps=3, loss=f"({attention} @ model(x)).mean()")).only("nonfinite-grad").help
    assert "mend the mask" in advice and "1e9" not in advice


@pytest.mark.parametrize(
    ("start", "loss", "words"),
    [
        ("optimizer.param_groups[0]['lr'] = 15; model = model[:1]", "(model(x) - y).square().mean()", "diverged"),
        ("", "(model(x) * torch.nan - y).square().mean()", "the number"),
        ("", "(model(x) + torch.nan - y).square().mean()", "a constant"),
        ("x[0, 0] = torch.nan", "loss()", "in the batch"),
    ],
)
def test_the_batch_is_blamed_only_if_it_was_seen_to_be_nan(run, on_host, start, loss, words):
    need_saved_tensors()
    report = run(SGD, start, LOOP.format(steps=90, loss=loss)).report
    advice = next(finding.help for finding in report.findings if finding.rule == "nonfinite-grad")
    assert words in advice and ("batch" in advice) == ("batch" in words)


def test_a_correct_detach_beside_a_cut_is_left_alone(run):
    program = """
        policy = nn.Linear(4, 2)
        optimizer.add_param_group({"params": policy.parameters()})
        for step in range(8):
            chances = torch.tensor([policy(row).log_softmax(0)[0].item() for row in x])
            advantage = (y - model(x))[:, 0]
            actor = -(chances * advantage.detach()).mean()
            optimizer.zero_grad()
            (actor + advantage.square().mean()).backward()
            optimizer.step()
    """
    for text in (program, program.replace("[0].item()", "[0]")):
        report = run(SGD, text).report
        assert not any("advantage" in "".join(edit.removed) for finding in report.findings for edit in finding.edits)
    assert [finding.rule for finding in report.findings] == ["missing-grad"]


def test_a_step_that_a_fused_kernel_skips_is_no_update(run):
    program = """
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
        for step in range(110):
            optimizer.zero_grad()
            scaler.scale(loss() * (torch.inf if step in (2, 95, 96) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    outcome = run(MODEL, program)
    assert (outcome.rules, outcome.report.updates, outcome.report.tensors[0].updates) == ([], 107, 107)


def test_the_step_that_makes_an_optimizers_state_is_no_update_and_no_resume(run):
    program = """
        from torch.distributed.checkpoint.state_dict import get_state_dict
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
        get_state_dict(model, optimizer)
        schedule.load_state_dict(schedule.state_dict() | {"last_epoch": 50})
    """
    outcome = run(MODEL, program, LOOP.format(steps=5, loss="loss()"))
    assert (outcome.rules, outcome.report.updates, outcome.report.unchecked) == (["partial-resume"], 5, ())


def test_updates_through_data_in_a_hook_are_counted(run):
    program = """
        def update(p):
            p.data.add_(p.grad, alpha=-0.01)
            p.grad = None
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(update)
        for step in range(90):
            loss().backward()
    """
    report = run(MODEL, program).report
    assert (report.findings, report.updates, {row.status for row in report.parameters}) == ([], 90, {"trained"})


@pytest.mark.parametrize("kind", ["numpy.float32", "torch.tensor"])
def test_a_rate_of_any_type_is_followed(run, on_host, kind):
    make = f"import numpy; optimizer = torch.optim.SGD(model.parameters(), lr={kind}({{}}))"
    assert run(MODEL, make.format(0.0), LOOP.format(steps=30, loss="loss()")).rules == ["lost-update"]
    unused = "schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)"
    assert run(MODEL, make.format(0.01), unused, LOOP.format(steps=30, loss="loss()")).rules == ["wrong-schedule"]


def test_a_term_that_leaves_a_tensor_without_a_gradient_is_announced_once(run, capsys):
    head = "head = nn.Linear(4, 1); optimizer.add_param_group({'params': head.parameters()})"
    run(SGD, head, LOOP.format(steps=30, loss="(loss() + (head(x) - y).square().mean().item())"), quiet=False)
    said = capsys.readouterr().err
    assert "missing-grad" in said and "constant-term" not in said


def test_a_finding_that_was_announced_and_does_not_stand_is_withdrawn(run, capsys):
    program = """
        for step in range(30):
            optimizer.zero_grad()
            extra = 0.1 * model[0].weight.abs().sum()
            total = loss() + extra if step > 20 else loss()
            total.backward()
            logged = total + extra
            optimizer.step()
    """
    assert run(SGD, program, quiet=False).rules == []
    assert "withdrawn[unused-loss]" in capsys.readouterr().err
