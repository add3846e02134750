"""Each model has its own books: its steps, its findings and its curves are those that it would have alone."""

import pytest
from programs import MODEL, SGD, need_saved_tensors

import gradwatch
from gradwatch.model.labels import summarise

MANY = """
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
nets = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in range(27)]
optimizers = [torch.optim.SGD((net[0] if i == 5 else net).parameters(), lr=0.01) for i, net in enumerate(nets)]
for step in range(30):
    for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        if i == 20:
            optimizer.zero_grad()
        optimizer.step()
"""
GAN = """
critic = nn.Linear(1, 1)
for_critic = torch.optim.SGD(critic.parameters(), lr=0.01)
for iteration in range(100):
    for_critic.zero_grad()
    (critic(model(x).detach()) - critic(y) - 1).square().mean().backward()
    for_critic.step()
    if iteration % {period} == {period} - 1:
        if iteration < {stale_from}:
            optimizer.zero_grad()
        critic(model(x)).square().mean().backward()
        optimizer.step()
"""


def test_the_faults_of_two_among_many_networks_are_not_joined(run):
    found = {finding.rule: finding.tensors for finding in run(MANY).report.findings}
    assert found.keys() == {"unoptimized-param", "discarded-grad"}
    assert all("[5]" in name for name in found["unoptimized-param"])
    assert all("[20]" in name for name in found["discarded-grad"])


def test_one_models_fault_does_not_hide_anothers_divergence(run):
    program = """
        wild = nn.Linear(4, 1)
        for_wild = torch.optim.SGD(wild.parameters(), lr=1.0)
        for step in range(30):
            loss().backward()
            optimizer.step()
            for_wild.zero_grad()
            nn.functional.mse_loss(wild(x), y).backward()
            for_wild.step()
    """
    assert sorted(run(SGD, program).rules) == ["diverging-loss", "stale-grad"]


def test_a_generator_counts_its_own_steps(run):
    assert run(SGD, GAN.format(period=5, stale_from=55)).only("stale-grad").first_step == 12
    history = run(SGD, GAN.format(period=1, stale_from=100)).report.history
    for series in (*history.loss, *history.grad_norm):
        assert (series.buckets[0].first_step, series.buckets[-1].last_step) == (1, 100)


def test_clients_that_share_a_fault_get_one_finding(run):
    program = """
        import copy
        class Client:
            def __init__(self):
                self.model = copy.deepcopy(model)
                self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        clients = [Client() for _ in range(3)]
        for _ in range(8):
            for i in range(3):
                for _ in range(3):
                    clients[i].optimizer.zero_grad()
                    nn.functional.mse_loss(clients[i].model(x), y).backward()
                    clients[i].optimizer.step()
                clients[i].model = copy.deepcopy(model)
    """
    assert run(MODEL, program).only("orphaned-param").label == "clients[*].model.* (12 tensors)"


def test_a_glob_closes_its_bracket():
    assert summarise(["nets[0].a.w", "nets[1].a.b", "nets[12].b.w"]) == "`nets[*].*` (3 tensors)"


def test_an_old_model_in_a_loss_object_is_not_cured_by_a_later_optimizer(run):
    program = """
        import copy
        criterion = nn.Sequential(model)
        model = copy.deepcopy(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.mse_loss(criterion(x), y).backward()
            optimizer.step()
    """
    finding = run(MODEL, program).only("orphaned-param")
    assert "run the forward pass through the model that `optimizer` holds" in finding.help and not finding.edits


def test_a_patch_clears_every_optimizer_that_applied_a_stale_gradient(run):
    program = """
        def train(first, second):
            for _ in range(4):
                loss().backward()
                first.step()
                second.step()
        train(*(torch.optim.SGD(layer.parameters(), lr=0.01) for layer in model[::2]))
    """
    [edit] = run(MODEL, program).only("stale-grad").edits
    assert [line.strip() for line in edit.added] == ["first.zero_grad()", "second.zero_grad()"]


def test_the_loss_of_an_accumulation_is_the_sum_of_its_micro_batches(run):
    loop = """
        first = loss().item()
        for i in range(48):
            (loss() / 12).backward()
            if i % 12 == 11:
                optimizer.step()
                optimizer.zero_grad()
    """
    outcome = run(SGD, loop)
    [series] = outcome.report.history.loss
    assert series.first == pytest.approx(outcome.variables["first"], rel=1e-5) and len(series.buckets) == 4


def test_with_a_clip_for_each_example_the_norm_is_that_of_the_update(run):
    loop = """
        sums = [torch.zeros_like(p) for p in model.parameters()]
        for row in range(8):
            optimizer.zero_grad()
            (model(x[row]) - y[row]).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for total, p in zip(sums, model.parameters()):
                total += p.grad
        for total, p in zip(sums, model.parameters()):
            p.grad = total
        optimizer.step()
        norm = torch.cat([total.flatten() for total in sums]).norm().item()
    """
    outcome = run(SGD, loop)
    assert outcome.report.history.grad_norm[0].last == pytest.approx(outcome.variables["norm"], rel=1e-5)


def test_a_nan_made_from_a_finite_batch_is_not_put_down_to_the_batch(run):
    loop = """
        def through_a_log(x):
            return model(x.log())
        optimizer.zero_grad()
        through_a_log(x).mean().backward()
        optimizer.step()
    """
    outcome = run(SGD, loop, strict=True, raises=gradwatch.GradientError)
    assert "batch" not in outcome.only("nonfinite-grad").help
    assert "nonfinite" not in {row.status for row in outcome.report.parameters}


def test_the_mean_of_an_empty_selection_is_named(run):
    loop = """
        for _ in range(20):
            optimizer.zero_grad()
            extra = model(x)[y > 100].mean()
            (loss() + extra).backward()
            optimizer.step()
    """
    assert "y > 100" in run(SGD, loop).only("nonfinite-loss").location.source


SHARED_LOOP = """
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
nets = [nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)) for _ in range(3)]
optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets]
for step in range(1, 31):
    for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
        if not ({stale}):
            optimizer.zero_grad()
        (nn.functional.mse_loss(net(x), y) + (torch.nan if {nan} else 0)).backward()
        optimizer.step()
        if step % 10 == 5:
            net.eval()
            with torch.no_grad():
                net(x)
            if not ({left_in_eval}):
                net.train()
"""


def shared_loop(run, stale="False", nan="False", left_in_eval="False"):
    """Give each finding's rule, first step and networks."""
    findings = run(SHARED_LOOP.format(stale=stale, nan=nan, left_in_eval=left_in_eval)).report.findings
    return [(found.rule, found.first_step, {name.split(".")[0] for name in found.tensors}) for found in findings]


def test_models_that_go_wrong_on_one_line_at_different_steps_keep_their_own(run):
    assert shared_loop(run, stale="i == 0 or (i == 2 and step >= 12)") == [
        ("stale-grad", 2, {"nets[0]"}),
        ("stale-grad", 12, {"nets[2]"}),
    ]


def test_models_that_go_wrong_on_one_line_at_the_same_step_share_a_finding(run):
    assert shared_loop(run, stale="i != 1") == [("stale-grad", 2, {"nets[0]", "nets[2]"})]


def test_a_mode_left_on_hides_no_outcome_of_another_model_in_the_same_loop(run):
    nan, left_in_eval = "i == 2 and step >= 8", "i == 1"
    alone = shared_loop(run, nan=nan) + shared_loop(run, left_in_eval=left_in_eval)
    assert [rule for rule, _, _ in alone] == ["nonfinite-loss", "wrong-mode"]
    assert sorted(shared_loop(run, nan=nan, left_in_eval=left_in_eval)) == alone


@pytest.mark.parametrize(
    ("labels", "words"),
    [("torch.full_like(text[:, 1:], -100)", "every label is -100"), ("text[:, :-1]", "is the input at t,")],
)
def test_sound_labels_of_one_model_do_not_excuse_anothers(run, labels, words):
    need_saved_tensors()
    program = f"""
        nets = [nn.ModuleList([nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 20)]) for _ in "ab"]
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
        for _ in range(8):
            text = torch.randint(20, (4, 11))
            for (embed, rnn, head), optimizer, labels in zip(nets, optimizers, (text[:, 1:], {labels})):
                logits = head(rnn(embed(text[:, :-1]))[0])
                optimizer.zero_grad()
                nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").backward()
                optimizer.step()
    """
    assert words in run(MODEL, program).only("wrong-labels").message


@pytest.mark.parametrize(
    ("term", "steps"),
    [
        ("(other.bias * (step < 12)).abs().sqrt().sum()", [5, 12]),
        ("other(model(x).detach().expand(-1, 4)).mean()", [5]),
    ],
    ids=["its own", "passed on"],
)
def test_a_second_models_nan_is_a_finding_only_if_it_made_it(run, on_host, term, steps):
    program = f"""
        other = nn.Linear(4, 1)
        for_other = torch.optim.SGD(other.parameters(), lr=0.001)
        for step in range(1, 16):
            optimizer.zero_grad()
            (loss() + (model[2].bias * (step < 5)).square().pow(0.5).sum()).backward()
            optimizer.step()
            for_other.zero_grad()
            (other(x).square().mean() + {term}).backward()
            for_other.step()
    """
    findings = run(SGD, program).report.findings
    assert [(found.rule, found.first_step) for found in findings] == [("nonfinite-grad", step) for step in steps]


SECOND = """
other = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
for_other = torch.optim.SGD(other.parameters(), lr=0.01)
def train(net, its_optimizer, steps=True, extra=lambda: 0):
    its_optimizer.zero_grad()
    (nn.functional.mse_loss(net(x), y) + extra()).backward()
    if steps:
        its_optimizer.step()
"""


@pytest.mark.parametrize("other_steps", [True, False])
def test_a_zero_lr_is_a_warning_whether_or_not_another_model_trains(run, other_steps):
    loop = f"""
        optimizer.param_groups[0]["lr"] = 0.0
        for _ in range(12):
            train(model, optimizer)
            train(other, for_other, steps={other_steps})
    """
    assert [f.severity for f in run(SGD, SECOND, loop).report.findings if f.rule == "lost-update"] == ["warning"]


def test_a_nan_is_not_put_on_the_line_of_another_models_like_graph(run):
    loop = """
        for net, its_optimizer in ((other, for_other), (model, optimizer)):
            for step in range(20):
                its_optimizer.zero_grad()
                value = nn.functional.mse_loss(net(x), y)
                if net is other:
                    value = value + 1.0
                elif step >= 7:
                    value = value + torch.nan
                value.backward()
                its_optimizer.step()
    """
    [finding] = run(SGD, SECOND, loop).report.findings
    assert (finding.rule, finding.location.source) == ("nonfinite-loss", "value = value + torch.nan")


def test_a_constant_term_has_its_own_step_beside_a_model_that_never_steps(run):
    loop = """
        for _ in range(12):
            optimizer.zero_grad()
            (loss() + 0.1 * model[0].weight.square().sum().item()).backward()
            optimizer.step()
            for_other.zero_grad()
            other(x).square().mean().backward()
            if {steps}:
                for_other.step()
    """
    reports = (run(SGD, SECOND, loop.format(steps=steps)).report for steps in (True, False))
    assert [f.first_step for report in reports for f in report.findings if f.rule == "constant-term"] == [3, 3]


def test_a_ghost_update_is_not_dated_by_another_models_idle_steps(run):
    loop = """
        for_other = torch.optim.SGD(other.parameters(), lr=0.01, momentum=0.9)
        for step in range(1, 13):
            for net, its_optimizer, frozen_from in ((model, optimizer, 2), (other, for_other, 7)):
                net[0].requires_grad_(step < frozen_from)
                its_optimizer.zero_grad(set_to_none=False)
                nn.functional.mse_loss(net(x), y).backward()
                its_optimizer.step()
    """
    finding = run(SGD, SECOND, loop).only("ghost-update")
    assert (finding.first_step, finding.count, finding.last_well) == (7, 6, None)


def test_sound_models_on_the_same_line_do_not_outvote_an_underflow(run, on_host):
    loop = """
        for _ in range(6):
            for net, its_optimizer, weight in ((model, optimizer, 1e-7), (other, for_other, 1.0)):
                for _ in range(1 if net is model else 3):
                    its_optimizer.zero_grad()
                    with torch.autocast("cpu", dtype=torch.float16):
                        out = net(x)
                    (weight * nn.functional.mse_loss(out.float(), y)).backward()
                    its_optimizer.step()
    """
    finding = run(SGD, SECOND, loop).only("underflowed-grad")
    assert {name.split(".")[0] for name in finding.tensors} == {"model"}


@pytest.mark.parametrize("steps", [5, 9, 100])
@pytest.mark.parametrize("update", ["p -= 0.01 * p.grad", "p.data -= 0.01 * p.grad"])
def test_updates_by_hand_all_count_where_the_optimizer_only_clears(run, steps, update):
    loop = f"""
        for _ in range({steps}):
            optimizer.zero_grad()
            loss().backward()
            with torch.no_grad():
                for p in model.parameters():
                    {update}
    """
    report = run(SGD, loop).report
    assert (report.findings, report.updates, {row.updates for row in report.tensors}) == ([], steps, {steps})


@pytest.mark.parametrize(
    ("saves", "unsaved"),
    [
        ("model, first", {"other"}),
        ("first, model", {"other"}),
        ("model, other", set()),
        ("model,", set()),
        ("model, first, copy.deepcopy(other).half()", set()),
        ("model, first, best", set()),
    ],
)
def test_one_saved_model_does_not_hide_another_that_is_saved_untrained(run, saves, unsaved):
    program = f"""
        import copy, io
        first = copy.deepcopy(other)
        for step in range(5):
            train(model, optimizer)
            train(other, for_other)
            if step == 2:
                best = copy.deepcopy(other)
        for saved in ({saves}):
            torch.save(saved.state_dict(), io.BytesIO())
    """
    findings = run(SGD, SECOND, program).report.findings
    assert {name.split(".")[0] for finding in findings for name in finding.tensors} == unsaved


def test_another_models_low_loss_does_not_pass_discarded_gradients_off_as_a_guard(run):
    loop = """
        for net, its_optimizer, weight in ((model, optimizer, 0.01), (other, for_other, 1.0)):
            for _ in range(10):
                its_optimizer.zero_grad()
                (weight * nn.functional.mse_loss(net(x), y)).backward()
                if net is other:
                    its_optimizer.zero_grad()
                its_optimizer.step()
    """
    assert {name.split(".")[0] for name in run(SGD, SECOND, loop).only("discarded-grad").tensors} == {"other"}


def test_a_dead_layer_is_found_while_other_models_take_turns(run):
    program = """
        nets = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(5)]
        nn.init.constant_(nets[3][0].bias, -50.0)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets]
        for _ in range(30):
            for net, optimizer in zip(nets, optimizers):
                optimizer.zero_grad()
                nn.functional.mse_loss(net(x), y).backward()
                optimizer.step()
    """
    assert all("[3]" in name for name in run(MODEL, program).only("dead-grad").tensors)


def test_a_nan_loss_is_not_displaced_by_the_symptom_of_another_models_fault(run):
    loop = """
        for_other.param_groups[0]["lr"] = 1e6
        for step in range(30):
            train(model, optimizer, extra=lambda: torch.nan if step >= 7 else 0)
            train(other, for_other)
    """
    findings = run(SGD, SECOND, loop).report.findings
    assert {(finding.rule, finding.tensors[0].split(".")[0]) for finding in findings} == {
        ("nonfinite-loss", "model"),
        ("nonfinite-grad", "other"),
    }


def test_a_fault_in_the_graph_gets_the_step_of_its_own_model(run):
    loop = """
        for _ in range(10):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        nets = [model, nn.Linear(4, 1)]
        optimizers = [optimizer, torch.optim.SGD(nets[1].parameters(), lr=0.01)]
        for _ in range(5):
            for net, its_optimizer, targets in zip(nets, optimizers, (y, y.squeeze(1))):
                its_optimizer.zero_grad()
                (net(x) - targets).square().mean().backward()
                its_optimizer.step()
    """
    assert run(SGD, loop).only("broadcast-loss").first_step == 1


ENSEMBLE = """
import torch
from torch import nn
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)
nets = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(6)]
lrs = [{lr} for i in range(6)]
optimizers = [] if {by_hand} else [torch.optim.SGD(net.parameters(), lr) for net, lr in zip(nets, lrs)]
for step in range(1, 31):
    for i, net in enumerate(nets):
        net.zero_grad()
        batch = x * torch.nan if {bad_batch} else x
        loss = nn.functional.mse_loss(net(batch), y[:, 0] if {broadcast} else y)
        if {root}:
            loss = loss + (net[2].bias * 0).sqrt().sum()
        if {negative_root}:
            loss = loss + (net[2].bias * 0 - 1).sqrt().sum()
        if {nan_loss}:
            loss = loss + torch.nan
        loss.backward()
        if optimizers:
            optimizers[i].step()
        else:
            for weight in net.parameters():
                weight.data -= lrs[i] * weight.grad
"""
FAULTS = {
    "lr": "50.0 if i == 4 else 0.01",
    "bad_batch": "i == 3 and step == 16",
    "broadcast": "i == 5",
    "root": "i == 1 and step >= 8",
    "negative_root": "i == 2 and step >= 12",
    "nan_loss": "i == 0 and step >= 10",
}


def ensemble(run, by_hand, *faults):
    """Give each finding's rule, line, first step and tensors."""
    switches = {**dict.fromkeys(FAULTS, "False"), "lr": "0.01", **{fault: FAULTS[fault] for fault in faults}}
    findings = run(ENSEMBLE.format(by_hand=by_hand, **switches)).report.findings
    return {(found.rule, found.location.line, found.first_step, found.tensors) for found in findings}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("by_hand", [False, True], ids=["optimizers", "by hand"])
@pytest.mark.parametrize(
    "faults",
    [("lr", "root"), ("root", "negative_root"), ("root", "bad_batch"), ("root", "nan_loss"), ("lr", "broadcast")],
    ids=" and ".join,
)
def test_two_members_of_an_ensemble_get_the_findings_that_each_would_alone(run, by_hand, faults):
    first, second = (ensemble(run, by_hand, fault) for fault in faults)
    assert len(first) == len(second) == 1
    assert ensemble(run, by_hand, *faults) == first | second


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("by_hand", [False, True], ids=["optimizers", "by hand"])
@pytest.mark.parametrize(
    ("fault", "text", "step"), [("broadcast", "mse_loss", 1), ("root", "* 0).sqrt", 8), ("nan_loss", "+ torch.nan", 10)]
)
def test_a_fault_of_one_member_of_an_ensemble_has_its_own_line(run, on_host, by_hand, fault, text, step):
    [(_, line, first_step, tensors)] = ensemble(run, by_hand, fault)
    assert text in ENSEMBLE.split("\n")[line - 1] and first_step == step
    assert len({name.split(".")[0] for name in tensors}) <= 1


def test_a_nan_that_is_averaged_into_many_clients_is_one_finding_that_says_so(run, on_host):
    program = """
        nets = [nn.Linear(4, 1) for _ in range(12)]
        optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
        for turn in range(4):
            for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
                for _ in range(3):
                    optimizer.zero_grad()
                    nn.functional.mse_loss(net(x * torch.nan if (i, turn) == (2, 1) else x), y).backward()
                    optimizer.step()
            mean = sum(net.weight.detach() for net in nets) / 12
            for net in nets:
                net.weight.data.copy_(mean)
    """
    finding = run(MODEL, program).only("nonfinite-grad")
    assert (finding.first_step, len(finding.tensors)) == (4, 24)
    assert any("follows at its step 7, probably" in event.text for event in finding.events)


def test_models_that_are_updated_by_hand_in_one_loop_have_a_curve_each(run):
    program = """
        weights = [torch.zeros(4, 1, requires_grad=True) for _ in range(3)]
        for _ in range(20):
            for w in weights:
                (x @ w - y).square().mean().backward()
                w.data -= 0.01 * w.grad
                w.grad = None
    """
    assert steps_of_losses(run(MODEL, program).report) == [(1, 20)] * 3


def steps_of_losses(report):
    return [(series.buckets[0].first_step, series.buckets[-1].last_step) for series in report.history.loss]


@pytest.mark.parametrize(
    "update",
    [
        "w, b = [(old - 0.1 * old.grad).detach().requires_grad_() for old in (w, b)]",
        "last = b; w, b = [nn.Parameter(old.data - 0.1 * old.grad) for old in (w, b)]",
    ],
    ids=["tensors", "parameters"],
)
def test_a_loop_that_makes_new_leaves_for_each_step_counts_its_steps(run, update):
    program = f"""
        w, b = nn.Parameter(torch.zeros(4, 1)), nn.Parameter(torch.zeros(1))
        for step in range(1, 21):
            ((x @ w + b - y).square().mean() + (torch.nan if step >= 12 else 0)).backward()
            {update}
    """
    report = run(MODEL, program).report
    assert steps_of_losses(report) == [(1, 20)]
    assert [incident.step for incident in report.incidents] == [12]


def test_the_next_trial_of_a_loop_that_makes_new_leaves_is_no_spike(run):
    program = """
        for scale in (1, 100):
            w = torch.zeros(4, 1, requires_grad=True)
            for _ in range(40):
                (x @ w - scale * y).square().mean().backward()
                w = (w - 0.05 * w.grad).detach().requires_grad_()
    """
    assert run(MODEL, program).report.incidents == []


def test_experts_that_are_updated_by_hand_in_turns_share_their_models_steps(run):
    program = """
        experts = [torch.zeros(4, 1, requires_grad=True) for _ in range(3)]
        bias = torch.zeros(1, requires_grad=True)
        for step in range(21):
            (x @ experts[step % 3] + bias - y).square().mean().backward()
            for weight in (experts[step % 3], bias):
                weight.data -= 0.01 * weight.grad
                weight.grad = None
    """
    assert steps_of_losses(run(MODEL, program).report) == [(1, 21)]


def test_a_model_that_loses_every_pass_is_reported_though_the_next_on_its_line_trains(run):
    program = """
        nets = [nn.Linear(4, 1) for _ in range(3)]
        for i, net in enumerate(nets):
            optimizer = torch.optim.SGD(net.parameters(), 0.01)
            for _ in range(10):
                optimizer.zero_grad()
                nn.functional.mse_loss(net(x), y).backward()
                if i == 1:
                    optimizer.zero_grad()
                optimizer.step()
    """
    finding = run(MODEL, program).only("discarded-grad")
    assert (finding.first_step, finding.count, len(finding.tensors)) == (1, 10, 2)


CANDIDATES = """
def backward(net):
    nn.functional.mse_loss(net(x), y).backward()
for trial in range(6):
    net = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(5):
        backward(net)
        optimizer.zero_grad()
    {then}
    for _ in range(10):
        backward(net)
        optimizer.step()
        optimizer.zero_grad()
"""


def test_candidates_that_are_timed_and_dropped_get_only_a_note(run):
    findings = run(MODEL, CANDIDATES.format(then="if trial % 2: continue")).report.findings
    assert [(found.rule, found.severity) for found in findings] == [("missing-step", "note")]


def test_one_empty_step_at_the_start_of_each_trial_is_no_habit_of_any_model(run):
    then = "backward(net); optimizer.zero_grad(); optimizer.step()"
    assert run(MODEL, CANDIDATES.format(then=then)).rules == []


def test_optimizers_that_find_nothing_to_apply_add_no_updates(run):
    program = """
        experts = [nn.Linear(4, 1) for _ in range(3)]
        optimizers = [torch.optim.SGD(expert.parameters(), 0.01) for expert in experts]
        for step in range(30):
            nn.functional.mse_loss(experts[step % 3](x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """
    assert run(MODEL, program).report.updates == 30


def test_a_pass_without_an_update_does_not_make_a_trained_model_unchanged(run):
    program = """
        for task in range(150):
            net = nn.Linear(4, 1)
            for step in range(4):
                nn.functional.mse_loss(net(x), y).backward()
                if step < 3:
                    for weight in net.parameters():
                        weight.data -= 0.01 * weight.grad
                        weight.grad = None
            for_outer_step = [weight.grad.clone() for weight in net.parameters()]
    """
    rows = run(MODEL, program).report.parameters
    assert {row.status for row in rows if row.name.startswith("net")} == {"trained"}


def test_gradients_that_are_only_read_after_training_are_no_spike(run):
    program = """
        for _ in range(60):
            loss().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
                weight.grad = None
        for _ in range(10):
            probe = x.clone().requires_grad_()
            (1000 * model(probe).sum()).backward()
            saliency = probe.grad.abs()
    """
    assert run(MODEL, program).report.incidents == []


def test_a_report_says_what_steps_count_where_a_loop_makes_new_leaves(run):
    program = """
        for trial in range(2):
            w = torch.zeros(4, 1, requires_grad=True)
            for step in range(1, 41):
                ((x @ w - y).square().mean() + (torch.nan if (trial, step) == (1, 5) else 0)).backward()
                {update}
    """
    anew = run(MODEL, program.format(update="w = (w - 0.05 * w.grad).detach().requires_grad_()")).report
    assert [incident.step for incident in anew.incidents] == [45]
    assert any("makes `w` anew for each backward pass: its steps count those passes" in line for line in anew.unchecked)
    in_place = run(MODEL, program.format(update="w.data -= 0.05 * w.grad; w.grad = None")).report
    assert [incident.step for incident in in_place.incidents] == [5]
    assert not any("anew" in line for line in in_place.unchecked)


WORKERS = """
import copy
workers = [copy.deepcopy(model) for _ in range(4)]
for turn in range(20):
    for worker in workers:
        worker.load_state_dict(model.state_dict())
        worker.zero_grad()
        nn.functional.mse_loss(worker(x), y).backward()
    for name, weight in model.named_parameters():
        mean = sum(worker.get_parameter(name).grad for worker in workers) / 4
        {update}
    {step}
workers[0].load_state_dict(model.state_dict())
"""


@pytest.mark.parametrize(
    ("update", "step"), [("weight.grad = mean", "optimizer.step()"), ("weight.data -= 0.01 * mean", "pass")]
)
def test_workers_that_reload_the_servers_weights_add_no_updates(run, update, step):
    report = run(SGD, WORKERS.format(update=update, step=step)).report
    assert (report.findings, report.updates) == ([], 20)


@pytest.mark.parametrize(
    "hand_on", ["meta.grad = weight.grad + (0 if meta.grad is None else meta.grad)", "meta.grad += weight.grad"]
)
def test_a_learner_that_is_reset_for_each_task_counts_its_own_updates_and_the_outer_ones(run, hand_on):
    program = f"""
        import copy
        learner = copy.deepcopy(model)
        for turn in range(10):
            for meta in model.parameters():
                meta.grad = torch.zeros_like(meta)
            for task in range(3):
                learner.load_state_dict(model.state_dict())
                for inner in range(3):
                    learner.zero_grad()
                    nn.functional.mse_loss(learner(x), y + task).backward()
                    for meta, weight in zip(model.parameters(), learner.parameters()):
                        if inner < 2:
                            weight.data -= 0.01 * weight.grad
                        else:
                            {hand_on}
            optimizer.step()
    """
    assert run(SGD, program).report.updates == 10 * (3 * 2 + 1)


@pytest.mark.parametrize(
    "order",
    [
        "[i for i in range(3) for _ in range(40)]",
        "[i for step in range(120) for i in range(3) if step % (i + 1) == 0]",
        "[i for step in range(40) for i in range(3)[:: 1 if step % 2 else -1]]",
        "[i for step in range(20) for i in (0, 0, 1, 1, 0, 0, 2)]",
    ],
    ids=["one after another", "at different rates", "back and forth", "one in seven"],
)
def test_a_dead_layer_is_found_in_whatever_order_the_models_train(run, order):
    program = f"""
        nets = [nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)) for _ in range(3)]
        nn.init.constant_(nets[2][0].bias, -50.0)
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets]
        for i in {order}:
            optimizers[i].zero_grad()
            nn.functional.mse_loss(nets[i](x), y).backward()
            optimizers[i].step()
    """
    assert all(name.startswith("nets[2]") for name in run(MODEL, program).only("dead-grad").tensors)
