"""Models that share their code are each judged on their own evidence, so a healthy one hides nothing."""

import pytest
from programs import need_saved_tensors

TORCH = """
import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
"""
LEARNERS = """
class Learner:
    def __init__(self, every, width=8, penalty="in time", keeps=False):
        self.net = nn.Sequential(nn.Linear(5, width), nn.ELU(), nn.Linear(width, 2))
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05)
        self.every, self.penalty, self.keeps, self.history = every, penalty, keeps, []
    def learn(self, x, y):
        self.optimizer.zero_grad()
        loss = F.mse_loss(self.net(x), y)
        penalty = (0 if self.penalty.startswith("zero") else 1e-3) * self.net[0].weight.abs().sum()
        if self.penalty in ("in time", "zero"):
            loss = loss + penalty
        loss.backward()
        if self.penalty.endswith("late"):
            loss = loss + penalty
        self.optimizer.step()
        self.history.append(loss if self.keeps else loss.item())
learners = [{learners}]
for turn in range(120):
    x = torch.randn(16, 5)
    for one in learners:
        if turn % one.every == 0:
            one.learn(x, x[:, :2])
"""
CLASSIFIERS = """
X = torch.randn(2000, 12)
Y = X[:, :4].argmax(1)
nets = [nn.Linear(12, 4) for _ in range({count})]
optimizers = [torch.optim.SGD(net.parameters(), 0.3) for net in nets]
for step in range(120):
    for index, (net, optimizer) in enumerate(zip(nets, optimizers)):
        rows, others = torch.randint(2000, (2, 64))
        optimizer.zero_grad()
        F.cross_entropy(net(X[rows]), Y[others if {is_shuffled} else rows]).backward()
        optimizer.step()
"""
ATTACK = """
net = nn.Sequential(nn.Linear(9, 18), nn.ReLU(), nn.Linear(18, 3))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(120):
    x = torch.randn(32, 9, requires_grad=True)
    y = x[:, :3].argmax(1)
    F.cross_entropy(net(x), (y + 1) % 3).backward()
    attacked = (x - 0.1 * x.grad.sign()).detach()
    optimizer.zero_grad()
    F.cross_entropy(net(attacked), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
SHARED_GAN = """
generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
nn.init.eye_(generator.weight)
nn.init.zeros_(generator.bias)
labels = torch.cat([torch.ones(64, 1), torch.zeros(64, 1)])
def for_generator():
    return F.softplus(-critic(generator(torch.randn(64, 2)))).mean()
def for_critic():
    points = torch.cat([torch.randn(64, 2), generator(torch.randn(64, 2)).detach()])
    return F.binary_cross_entropy_with_logits(critic(points), labels)
turns = [(for_generator, torch.optim.SGD(generator.parameters(), 0.01))]
turns += [(for_critic, torch.optim.SGD(critic.parameters(), 0.5))]
for step in range(200):
    for loss, optimizer in turns:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
"""
LEFT_IN_EVAL = """
net, teacher = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)), nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.02)
for step in range(40):
    x = torch.randn(16, 4)
    with torch.no_grad():
        y = x[:, :1] + 0.1 * {target}
    optimizer.zero_grad()
    F.mse_loss(net(x), y).backward()
    optimizer.step()
    if step % 10 == 5:
        net.eval()
        with torch.no_grad():
            net(torch.ones(2, 4))
"""


@pytest.mark.parametrize(
    ("learners", "index"),
    [
        ("Learner(1), Learner(2), Learner(3, penalty='late'), Learner(4)", 2),
        ("Learner(3, penalty='late'), Learner(1)", 0),
        ("Learner(1, penalty='off'), Learner(1, penalty='late'), Learner(1)", 1),
    ],
)
def test_a_late_penalty_is_found_beside_learners_that_add_it_in_time(run, learners, index):
    finding = run(TORCH, LEARNERS.format(learners=learners)).only("unused-loss")
    assert list(finding.tensors) == [f"learners[{index}].net.0.weight"]
    assert "only after" in finding.message


@pytest.mark.parametrize("penalty", ["off", "zero", "zero, late"])
def test_a_penalty_that_is_off_for_one_learner_is_silent(run, penalty):
    learners = f"Learner(1), Learner(2, penalty={penalty!r}), Learner(1)"
    assert not run(TORCH, LEARNERS.format(learners=learners)).report.findings


@pytest.mark.parametrize(("count", "index"), [(2, 0), (2, 1), (3, 1)])
def test_shuffled_labels_are_noted_beside_models_that_learn(run, count, index):
    need_saved_tensors()
    [finding] = run(TORCH, CLASSIFIERS.format(count=count, is_shuffled=f"index == {index}")).report.findings
    assert (finding.rule, finding.severity) == ("flat-loss", "note")
    assert list(finding.tensors) == [f"nets[{index}].weight", f"nets[{index}].bias"]


def test_a_model_that_has_learnt_since_it_was_last_sampled_is_not_flat(run):
    assert not run(TORCH, CLASSIFIERS.format(count=4, is_shuffled="step < 15")).report.findings


def test_a_critic_that_shares_a_line_with_its_generator_may_stay_at_chance(run):
    assert not run(TORCH, SHARED_GAN).report.findings


def test_a_loss_that_trains_nothing_is_not_flat(run):
    assert not run(TORCH, ATTACK).report.findings


@pytest.mark.parametrize(("keeps", "name"), [(False, "learners[0].history"), (True, "learners[*].history")])
def test_the_list_that_grows_is_named_and_not_the_list_of_learners(run, keeps, name):
    learners = f"Learner(1, keeps=True), Learner(2, keeps={keeps}), Learner(3, keeps={keeps}), Learner(4)"
    outcome = run(TORCH, LEARNERS.format(learners=learners))
    finding = outcome.only("retained-graph")
    assert list(finding.tensors) == [name]
    assert "history.append" in (TORCH + "\n" + LEARNERS).splitlines()[finding.location.line - 1]


@pytest.mark.parametrize("target", ["teacher(x)", "net[2].bias"])
def test_eval_mode_is_not_excused_by_a_target_that_the_mode_does_not_affect(run, target):
    run(TORCH, LEFT_IN_EVAL.format(target=target)).only("wrong-mode")


def test_eval_mode_is_excused_by_the_models_own_results(run):
    assert not run(TORCH, LEFT_IN_EVAL.format(target="teacher(x + net(x))")).report.findings


DISTILLING = """
x, y = torch.randn(32, 4), torch.randint(3, (32,))
def fit(teacher=None):
    model = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(30):
        logits = model(x)
        loss = F.cross_entropy(logits, y)
        if teacher is not None:
            loss = F.mse_loss(logits, teacher(x).detach())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model
{calls}
"""
EPISODES = """
actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
for_actor, for_critic = torch.optim.SGD(actor.parameters(), 0.1), torch.optim.SGD(critic.parameters(), 0.1)
history = []
for episode in range({episodes}):
    terms = []
    for _ in range({length}):
        state = torch.randn(8, 4)
        terms.append(actor(state).square().mean())
        for_critic.zero_grad()
        (critic(state) - state[:, :1]).square().mean().backward()
        for_critic.step()
    for_actor.zero_grad()
    loss = torch.stack(terms).mean()
    loss.backward()
    for_actor.step()
    history.append({kept})
"""


@pytest.mark.parametrize("calls", ["fit(fit())", "teacher = fit()\nfit(teacher)"])
def test_a_term_that_only_a_later_model_of_the_line_drops_is_a_note(run, calls):
    [finding] = run(TORCH, DISTILLING.format(calls=calls)).report.findings
    assert (finding.rule, finding.severity) == ("unused-loss", "note")


def test_a_critics_passes_do_not_finish_the_graphs_that_an_actor_collects(run):
    assert not run(TORCH, EPISODES.format(episodes=4, length=80, kept="loss.item()")).report.findings


def test_an_actors_kept_graphs_are_counted_in_its_own_passes(run):
    program = EPISODES.format(episodes=50, length=6, kept="loss")
    finding = run(TORCH, program).only("retained-graph")
    assert list(finding.tensors) == ["history"]
    assert 30 <= finding.count == finding.first_step - 1 < 50
    assert (TORCH + "\n" + program).splitlines()[finding.events[-1].location.line - 1].strip() == "loss.backward()"


def test_two_flat_models_on_one_line_are_both_named(run):
    need_saved_tensors()
    [finding] = run(TORCH, CLASSIFIERS.format(count=3, is_shuffled="index != 1")).report.findings
    assert set(finding.tensors) == {f"nets[{index}].{name}" for index in (0, 2) for name in ("weight", "bias")}
    assert "several models" in finding.evidence


def test_a_running_total_is_found_in_the_second_model_of_a_line(run):
    program = """
    def update(model, optimizer, is_cumulative):
        optimizer.zero_grad()
        total = 0
        for x in torch.randn(3, 16, 8):
            loss = F.mse_loss(model(x), x[:, :1]) / 3
            total = total + loss
            (total if is_cumulative else loss).backward(retain_graph=is_cumulative)
        optimizer.step()
    models = nn.Linear(8, 1), nn.Linear(8, 1)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    for step in range(10):
        for index in 0, 1:
            update(models[index], optimizers[index], index == 1)
    """
    run(TORCH, program).only("misweighted-grad")


BESIDE_ANOTHER = """
other, model = nn.Linear(8, 1), nn.Linear(8, 8)
for_other, optimizer = torch.optim.SGD(other.parameters(), 0.01), torch.optim.SGD(model.parameters(), 0.01)
state = torch.zeros(16, 8)
for step in range(1, 61):
    x = torch.randn(16, 8)
    for_other.zero_grad()
    other(x).square().mean().backward()
    for_other.step()
    optimizer.zero_grad()
    {before}
    loss.backward()
    optimizer.step()
    {after}
"""


@pytest.mark.parametrize(
    ("rule", "before"),
    [
        ("freed-graph", "state = model(x + (state if step > 11 else 0)).tanh(); loss = state.mean()"),
        ("modified-in-place", "out = model(x).exp(); loss = (out.mul_(2) if step > 11 else out).mean()"),
    ],
)
def test_a_crash_is_dated_by_its_own_model_and_counted_once(run, rule, before):
    finding = run(TORCH, BESIDE_ANOTHER.format(before=before, after=""), raises=RuntimeError).only(rule)
    assert (finding.first_step, finding.count) == (12, 1)


def test_a_late_penalty_shows_its_own_backward_and_says_that_it_was_sampled(run):
    before = "loss, penalty = model(x).square().mean(), model.weight.abs().sum()"
    finding = run(TORCH, BESIDE_ANOTHER.format(before=before, after="loss = loss + penalty")).only("unused-loss")
    assert [event.location.source.strip() for event in finding.events if event.kind == "backward"] == [
        "loss.backward()"
    ]
    assert finding.last_well == 0


def test_a_penalty_that_is_switched_on_later_is_withdrawn_beside_another_model(run):
    before = (
        "loss, penalty = model(x).square().mean(), model.weight.abs().sum()\n    if step > 30: loss = loss + penalty"
    )
    assert not run(TORCH, BESIDE_ANOTHER.format(before=before, after="")).report.findings


@pytest.mark.parametrize("onset", [1, 40])
def test_underflow_says_that_it_was_sampled(run, on_host, onset):
    before = f"""with torch.autocast("cpu", dtype=torch.float16): out = model(x)
    loss = (1e-6 if step >= {onset} else 1) * F.mse_loss(out.float(), x)"""
    program = BESIDE_ANOTHER.format(before=before, after="").replace("61", "301")
    [finding] = run(TORCH, program).report.findings
    assert finding.rule == "underflowed-grad" and finding.last_well < onset <= finding.first_step


def test_an_orphaned_client_is_found_though_it_is_reloaded_in_each_round(run):
    program = """
    server, client = nn.Linear(8, 1), nn.Linear(8, 1)
    optimizer = torch.optim.SGD(client.parameters(), 0.01)
    for turn in range(6):
        client.load_state_dict({key: value.clone() for key, value in server.state_dict().items()}, assign=turn == 2)
        for x in torch.randn(5, 32, 8):
            optimizer.zero_grad()
            F.mse_loss(client(x), x[:, :1]).backward()
            optimizer.step()
        server.load_state_dict(client.state_dict())
    """
    finding = run(TORCH, program).only("orphaned-param")
    assert (finding.first_step, finding.count) == (11, 20)


FASTER_MODEL = """
other = nn.Linear(3, 1)
for_other = torch.optim.SGD(other.parameters(), 0.01)
def train_other(steps):
    for _ in range(steps):
        for_other.zero_grad()
        other(torch.ones(5, 3)).square().mean().backward()
        for_other.step()
train_other(7)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, {outputs}))
optimizer = torch.optim.SGD({weights}, 0.01)
for step in range(1, 21):
    train_other(2)
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    {loss}
    loss.backward()
    {before_step}
    optimizer.step()
"""


def beside_a_faster_model(loss, outputs=2, weights="model.parameters()", before_step=""):
    return FASTER_MODEL.format(loss=loss, outputs=outputs, weights=weights, before_step=before_step)


@pytest.mark.parametrize("onset", [1, 6])
@pytest.mark.parametrize(
    ("rule", "loss"),
    [
        ("missing-grad", "loss = model(x).mean().detach() if step == {} else model(x).mean()"),
        ("wrong-labels", "loss = F.cross_entropy(model(x), torch.full((8,), int(step == {})))"),
        ("nonfinite-loss", "loss = (model(x).square() / (step - {})).mean(); assert loss.isfinite()"),
    ],
)
def test_a_crash_before_backward_is_dated_by_its_own_model(run, on_host, rule, loss, onset):
    program = beside_a_faster_model(loss.format(onset), outputs=1)
    findings = run(TORCH, program, raises=(RuntimeError, IndexError, AssertionError)).report.findings
    assert [(finding.rule, finding.first_step) for finding in findings if finding.last_well is None] == [(rule, onset)]


def test_a_dropped_term_is_found_beside_a_faster_model(run):
    program = beside_a_faster_model("out = model(x); loss = F.mse_loss(out, x[:, :2]); loss = out.abs().mean()")
    run(TORCH, program).only("unused-loss")


def test_an_empty_optimizer_is_found_beside_a_model_that_trains(run):
    program = beside_a_faster_model("loss = model(x).square().mean()", weights="[{'params': []}]")
    assert run(TORCH, program).only("missing-step").message == "a loss trains nothing: `optimizer` holds no tensor"


def test_a_cut_under_decay_by_hand_is_found_beside_a_model_without_that(run):
    decay = "for weight in model.parameters(): weight.data.mul_(0.99)"
    program = beside_a_faster_model("loss = model[1](model[0](x).detach()).square().mean()", before_step=decay)
    assert set(run(TORCH, program).only("missing-grad").tensors) == {"model.0.weight", "model.0.bias"}


@pytest.mark.parametrize(("keep", "severity"), [("= loss", "note"), ("+= loss", "warning")])
def test_a_slot_for_each_client_grows_only_if_it_is_a_running_total(run, keep, severity):
    program = f"""
    net = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.02)
    latest = [0] * 60
    for turn in range(5):
        for client, x in enumerate(torch.randn(60, 16, 8)):
            loss = F.mse_loss(net(x), x[:, :1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            latest[client] {keep}
    """
    [finding] = run(TORCH, program).report.findings
    assert (finding.rule, finding.severity) == ("retained-graph", severity)


def test_kept_graphs_are_found_and_counted_in_one_of_many_models(run):
    learners = "Learner(1, keeps=index == 1) for index in range(27)"
    finding = run(TORCH, LEARNERS.format(learners=learners)).only("retained-graph")
    assert list(finding.tensors) == ["learners[1].history"]
    assert finding.count == finding.first_step - 1


@pytest.mark.parametrize("passes", [37, 39, 40])
def test_an_unfinished_accumulation_is_no_point_of_the_curve(run, passes):
    program = f"""
    net = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for index in range({passes}):
        ((net(torch.ones(8)).square().mean() + 1) / 4).backward()
        if index % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    """
    [series] = run(TORCH, program).report.history.loss
    assert series.last >= 1 and sum(bucket.size for bucket in series.buckets) == passes // 4


UNEVEN_WORKERS = """
truth = torch.randn(10, 4)
nets = [nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4)) for _ in range(4)]
{setup}
for tick in range(1, 401):
    for index, net in enumerate(nets[: 4 if tick % 2 else 2]):
        x = torch.randn(32, 10)
        y = (x @ truth + 0.5 * torch.randn(32, 4)).argmax(1)
        net.zero_grad()
        F.cross_entropy(net(x), y).backward()
        {update}
"""


@pytest.mark.parametrize(
    ("setup", "update"),
    [
        ("", "for weight in net.parameters(): weight.data.add_(weight.grad, alpha=-0.02)"),
        ("optimizers = [torch.optim.SGD(net.parameters(), 0.005) for net in nets]", "optimizers[index].step()"),
    ],
)
def test_slow_learners_that_share_a_line_unevenly_are_not_flat(run, setup, update):
    assert not run(TORCH, UNEVEN_WORKERS.format(setup=setup, update=update)).report.findings


def test_a_students_detached_term_is_not_blamed_on_its_teachers_no_grad(run):
    program = """
    teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)
    for_teacher, optimizer = (torch.optim.SGD(net.parameters(), 0.1) for net in (teacher, student))
    x, y = torch.randn(16, 4), torch.randint(3, (16,))
    for _ in range(20):
        for_teacher.zero_grad()
        F.cross_entropy(teacher(x), y).backward()
        for_teacher.step()
    for _ in range(20):
        with torch.no_grad():
            soft = teacher(x).softmax(1)
        out = student(x)
        term = F.kl_div(out.log_softmax(1), soft, reduction="batchmean").detach()
        optimizer.zero_grad()
        (F.cross_entropy(out, y) + term).backward()
        optimizer.step()
    """
    finding = run(TORCH, program).only("constant-term")
    assert "detach" in finding.location.source and set(finding.tensors) == {"student.weight", "student.bias"}


@pytest.mark.parametrize(("every", "rules"), [(10, ["orphaned-param"]), (1, [])])
def test_a_replaced_head_is_orphaned_unless_it_moves_at_most_steps(run, every, rules):
    program = f"""
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net[2] = nn.Linear(8, 1)
    for step, x in enumerate(torch.randn(40, 16, 4)):
        if step % {every} == 0:
            net[2].load_state_dict({{key: 0.9 * value for key, value in net[2].state_dict().items()}})
        net.zero_grad()
        F.mse_loss(net(x), x[:, :1]).backward()
        optimizer.step()
    """
    assert run(TORCH, program).rules == rules


def test_a_total_that_a_slower_backward_uses_is_not_noted_as_unused(run):
    program = """
    slow, fast = nn.Linear(4, 1), nn.Linear(4, 1)
    for_slow, for_fast = (torch.optim.SGD(net.parameters(), 0.01) for net in (slow, fast))
    for turn in range(3):
        total = 0
        for x in torch.randn(20, 8, 4):
            total = total + F.mse_loss(slow(x), x[:, :1])
            for_fast.zero_grad()
            F.mse_loss(fast(x), x[:, :1]).backward()
            for_fast.step()
        for_slow.zero_grad()
        total.backward()
        for_slow.step()
    """
    assert not run(TORCH, program).report.findings


def test_models_that_accumulate_in_turns_each_get_whole_sums_on_their_curves(run):
    program = """
    nets = [nn.Linear(4, 1) for _ in range(3)]
    optimizers = [torch.optim.SGD(net.parameters(), 1e-4) for net in nets]
    for index in range(420):
        for net, optimizer, length in zip(nets, optimizers, (2, 3, 7)):
            ((1e-3 * net(torch.ones(4)).square().mean() + 1) / length).backward()
            if index % length == length - 1:
                optimizer.step()
                optimizer.zero_grad()
    """
    curves = run(TORCH, program).report.history.loss
    assert sorted(sum(bucket.size for bucket in series.buckets) for series in curves) == [60, 140, 210]
    assert min(bucket.low for series in curves for bucket in series.buckets) > 0.99
