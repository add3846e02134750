"""`why`, `expect` and `terms`, each with and without a watch."""

import contextlib
import sys

import pytest
import torch
from programs import SGD
from samples import HOSTILE
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch


@pytest.fixture(params=["alone", "watched"])
def model(request):
    torch.manual_seed(0)
    with gradwatch.watch(quiet=True) if request.param == "watched" else contextlib.nullcontext():
        yield nn.ModuleDict({"body": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 1)})


def data():
    return torch.arange(12.0).reshape(3, 4)


class Withholds(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return None


def under_no_grad(x):
    with torch.no_grad():
        return x * 2


@pytest.mark.parametrize(
    ("between", "reason", "line"),
    [
        (lambda x: x, "reached", None),
        (lambda x: x.detach(), "cut", "x.detach()"),
        (lambda x: x.data, "cut", "x.data"),
        (lambda x: torch.tensor(x.tolist()), "cut", "x.tolist()"),
        (lambda x: torch.eye(4)[x.argmax(1)], "cut", "x.argmax(1)"),
        (under_no_grad, "cut", "with torch.no_grad():"),
        (Withholds.apply, "cut", "return None"),
        (lambda x: x.round(), "zero", "x.round()"),
        (lambda x: data(), "unused", None),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "reached", None),
    ],
)
def test_why_runs_a_function_once_to_find_the_line(model, between, reason, line):
    calls, tracer = [], sys.gettrace()

    def loss():
        calls.append(None)
        return model.head(between(model.body(data()))).sum()

    answer = gradwatch.why(model.body.weight, loss)
    assert (answer.reason, len(calls), sys.gettrace()) == (reason, 1, tracer)
    assert line in answer.location.source if line else answer.location is None
    assert str(answer).startswith(f"{reason}: `model.body.weight` ")
    assert all(parameter.grad is None for parameter in model.parameters())


def test_why_finds_a_cut_while_another_tool_traces(model):
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        answer = gradwatch.why(model.body.weight, lambda: model.head(model.body(data()).detach()).sum())
    finally:
        sys.settrace(before)
    assert answer.reason == "cut" and "detach" in answer.location.source


@pytest.mark.parametrize("is_freed", [False, True])
def test_why_with_a_tensor_before_and_after_backward(model, is_freed):
    model.head.bias.requires_grad_(False)
    hidden = model.body(data())
    loss = model.head(hidden.tanh()).sum() + 0 * model.norm.bias.sum()
    if is_freed:
        loss.backward()
    asked = model.body.weight, model.head.bias, hidden, model.norm.weight, model.norm.bias
    assert [gradwatch.why(x, loss).reason for x in asked] == ["reached", "frozen", "non-leaf", "unused", "zero"]
    assert gradwatch.why(model.body.weight, loss.detach()).reason == "cut"


def test_questions_leave_every_grad_and_the_graph_as_they_were(model):
    hidden = model.body(data())
    hidden.retain_grad()
    loss = model.head(hidden.tanh()).sum()
    model.head.bias.grad = grad = torch.ones(1)
    gradwatch.why(model.body.weight, loss)
    gradwatch.terms({"loss": loss}, model)
    assert hidden.grad is None and model.body.weight.grad is None and model.head.bias.grad is grad and grad == 1
    loss.backward()
    assert model.head.bias.grad == 4


def test_questions_hide_no_fault_from_a_watch_and_add_none(run):
    outcome = run(
        SGD,
        """
        import gradwatch
        optimizer = torch.optim.SGD(model[2].parameters(), lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            total = loss()
            gradwatch.terms({"total": total}, model)
            gradwatch.why(model[0].weight, loss)
            total.backward()
            gradwatch.why(model[0].weight, total)
            optimizer.step()
        """,
    )
    assert ([found.rule for found in outcome.report.findings], outcome.report.backwards) == (["unoptimized-param"], 6)


def step(model, parameters, lr=0.1, between=lambda x: x):
    optimizer = torch.optim.SGD(parameters, lr=lr)
    model.head(between(model.body(data()))).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_expect_passes_after_one_step_and_trains_wins(model):
    with gradwatch.watch(quiet=True) as earlier:
        pass
    with gradwatch.expect(model, trains=["head.*"], frozen=["*"]) as result:
        step(model, model.head.parameters())
    assert str(result) == "as expected, 2 tensors changed and 7 stayed the same"
    assert "2 tensors changed" in result._repr_html_() and gradwatch.last_report() is earlier.report


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda m: step(m, m.head.parameters()), "not optimized"),
        (lambda m: step(m, m.parameters(), between=torch.detach), "no gradient"),
        (lambda m: step(m, m.parameters(), between=torch.round), "zero gradient"),
        (lambda m: step(m, m.parameters(), lr=0.0), "left it unchanged"),
        (lambda m: (m.body.requires_grad_(False), step(m, m.parameters())), "frozen"),
        (lambda m: m.body(data()).sum().backward(), "no optimizer step"),
        (lambda m: None, "no backward pass"),
    ],
)
def test_expect_names_each_tensor_that_did_not_train_with_the_reason(model, block, reason):
    with pytest.raises(gradwatch.GradientError) as caught, gradwatch.expect(model, trains=["body.*"]):
        block(model)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split("`")[1] for line in lines] == ["body.weight", "body.bias"]
    assert all(reason in line for line in lines)


def test_expect_sees_buffers_and_a_single_bit(model):
    model.body.weight = nn.Parameter(torch.ones(1000, 1000, dtype=torch.bfloat16))
    with pytest.raises(gradwatch.GradientError) as caught, gradwatch.expect(model, frozen="*"):
        model.norm(data())
        model.body.weight.data.view(torch.int16)[777, 333] += 1
    offenders = [line.split("`")[1] for line in str(caught.value).splitlines()[1:]]
    assert offenders == ["body.weight", "norm.running_mean", "norm.running_var", "norm.num_batches_tracked"]


def test_expect_lets_the_blocks_own_error_through(model):
    with pytest.raises(KeyError), gradwatch.expect(model, trains=["*"]):
        raise KeyError


def test_terms_gives_norms_and_cosines(model):
    hidden = model.body(data())
    rec, push = model.head(hidden).sum(), hidden.square().sum()
    result = gradwatch.terms({"rec": rec, "back": -0.5 * rec, "push": push, HOSTILE: push.item()}, model)
    push.backward()
    true = torch.cat([model.body.weight.grad.flatten(), model.body.bias.grad]).norm().item()
    assert result.norms["push"] == {"body": pytest.approx(true), "norm": 0, "head": 0}
    assert result.cosines["rec"]["back"] == pytest.approx(-1) and result.cosines["rec"][HOSTILE] is None
    assert all(words in str(result) for words in ("is absent", "`push` dominates", "`rec` and `back` are opposed"))
    assert "<table>" in result._repr_html_() and "<script>" not in result._repr_html_()
    assert "head.bias" in gradwatch.terms({"rec": model.head(data()).sum()}, model, depth=2).norms["rec"]


def freed(model):
    (loss := model.body(data()).tanh().sum()).backward()
    return loss


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda m: gradwatch.why(m, torch.ones(())), "one tensor"),
        (lambda m: gradwatch.why(m.head.bias, 1.5), "not float"),
        (lambda m: gradwatch.why(m.head.bias, lambda: None), "must return a tensor"),
        (lambda m: gradwatch.expect(m, trains=["heat.*"]).__enter__(), "`heat.*` in `trains` matches no parameter"),
        (lambda m: gradwatch.expect(m, trains=["*running_mean"]).__enter__(), "matches no parameter"),
        (lambda m: gradwatch.expect(m, frozen=["*", "x"]).__enter__(), "`x` in `frozen`"),
        (lambda m: gradwatch.expect(m).__enter__(), "nothing to check"),
        (lambda m: gradwatch.terms([1], m), "by name"),
        (lambda m: gradwatch.terms({"a": data()}, m), "of shape (3, 4)"),
        (lambda m: gradwatch.terms({"a": 1.0}, None), "`nn.Module`"),
        (lambda m: gradwatch.terms({"a": freed(m)}, m), "before `backward()`"),
    ],
)
def test_bad_input_names_the_cause(model, ask, words):
    with pytest.raises(gradwatch.UsageError) as caught:
        ask(model)
    assert words in str(caught.value)


def test_why_leaves_the_random_state_and_the_statistics_as_they_were():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    state, generator = {key: x.clone() for key, x in model.state_dict().items()}, torch.get_rng_state()
    assert gradwatch.why(model[0].weight, lambda: model(torch.randn(8, 4)).square().mean()).reason == "reached"
    assert torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(x, state[key]) for key, x in model.state_dict().items())


@pytest.mark.parametrize(("factor", "reason"), [(0.0, "only weight decay"), (torch.nan, "turned NaN")])
def test_expect_needs_a_finite_gradient_that_is_not_zero(model, factor, reason):
    optimizer = torch.optim.AdamW(model.body.parameters(), weight_decay=0.5)
    with pytest.raises(gradwatch.GradientError, match=reason), gradwatch.expect(model, trains=["body.*"]):
        (factor * model.body(data())).sum().backward()
        optimizer.step()


def test_expect_sees_a_gradient_that_comes_once_and_late(model):
    optimizer = torch.optim.AdamW(model.body.parameters())
    with gradwatch.expect(model, trains=["body.*"]) as result:
        for number in range(50):
            optimizer.zero_grad()
            ((number == 48) * model.body(data())).sum().backward()
            optimizer.step()
    assert result.is_checked


@pytest.mark.parametrize("is_held", [False, True])
def test_expect_passes_an_averaged_copy(is_held):
    pair = nn.ModuleDict({"online": nn.Linear(2, 1), "average": nn.Linear(2, 1)})
    optimizer = torch.optim.AdamW((pair if is_held else pair.online).parameters())
    with gradwatch.expect(pair, trains=["*"]) as result:
        pair.online(torch.ones(2)).sum().backward()
        optimizer.step()
        for average, online in zip(pair.average.parameters(), pair.online.parameters()):
            average.data.lerp_(online.data, 0.1)
    assert result.is_checked


def test_why_names_the_operation_behind_a_gradient_that_is_not_finite(model):
    def loss():
        return (0 * model.body(data())).sqrt().sum()

    answer = gradwatch.why(model.body.weight, loss)
    assert answer.reason == "nonfinite" and "`Sqrt`" in answer.message and "sqrt" in answer.location.source
    (total := loss()).backward()
    assert gradwatch.why(model.body.weight, total).reason == "nonfinite"


def test_why_does_not_call_a_tensor_reached_where_backward_would_raise():
    weight = torch.ones(3, requires_grad=True)
    result = weight.exp()
    loss = result.sum()
    result.add_(1)
    with pytest.raises(gradwatch.UsageError, match="modified by an inplace operation"):
        gradwatch.why(weight, loss)


def test_expect_sees_a_sparse_buffer_whose_values_have_only_moved(model):
    model.register_buffer("edges", torch.eye(3).to_sparse())
    with pytest.raises(gradwatch.GradientError, match="edges"), gradwatch.expect(model, frozen="*"):
        model.edges = torch.eye(3).flip(0).to_sparse()
