"""The rules that read a forward trace: with default devices, threads, several models and other spellings."""

import threading

import pytest
import torch
from programs import MODEL, SGD

import gradwatch


def loop(*body, steps=12):
    lines = ("optimizer.zero_grad()", *body, "optimizer.step()")
    return f"for step in range({steps}):\n" + "".join(f"    {line}\n" for line in lines)


def verdicts(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


CUT = "hidden = model[:2](x).detach()"
FROM_HIDDEN = "nn.functional.mse_loss(model[2](hidden), y).backward()"
AS_NUMBER = "penalty = model[0].weight.abs().sum().item()"


@pytest.mark.parametrize(
    ("rule", "body"),
    [("missing-grad", (CUT, FROM_HIDDEN)), ("constant-term", (AS_NUMBER, "(loss() + 0.1 * penalty).backward()"))],
)
def test_a_default_device_hides_nothing(run, on_host, rule, body):
    try:
        outcome = run("import torch; torch.set_default_device('cpu')", SGD, loop(*body))
    finally:
        torch.set_default_device(None)
    assert outcome.only(rule).location.source == body[0] and not outcome.report.unchecked


def test_a_trace_that_the_program_keeps_breaking_off_is_listed_as_unchecked(run):
    own_mode = """
    class Passing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))
    """
    outcome = run(SGD, own_mode, loop("with Passing(): x.sum()", CUT, FROM_HIDDEN))
    assert any("function modes" in sentence for sentence in outcome.report.unchecked)


def test_a_cut_is_followed_through_a_new_wrapper(run):
    body = "rows = model[:2](x).data * 2", "hidden = torch.autograd.Variable(rows)", FROM_HIDDEN
    assert run(SGD, loop(*body)).only("missing-grad").location.source == body[0]


@pytest.mark.parametrize("count", [2, 27, 40])
def test_one_cut_among_many_networks(run, count):
    text = f"""
    nets = [nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)) for _ in range({count})]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets]
    for step in range(5):
        for net, optimizer in zip(nets, optimizers):
            optimizer.zero_grad()
            hidden = net[0](x)
            if net is nets[1]:
                hidden = hidden.detach()
            nn.functional.mse_loss(net[1](hidden), y).backward()
            optimizer.step()
    """
    assert run(MODEL, text).only("missing-grad").location.source == "hidden = hidden.detach()"


@pytest.mark.parametrize(
    ("weights", "severity"), [("scores.argmax(1, True) > 0", "note"), ("scores[:, :1]", "warning")]
)
def test_no_grad_is_no_fault_where_only_a_choice_comes_of_it(run, weights, severity):
    scorer = "scorer = nn.Linear(4, 3); optimizer.add_param_group({'params': scorer.parameters()})"
    body = "with torch.no_grad(): scores = scorer(x)", f"((model(x) - y).square() * ({weights})).mean().backward()"
    assert verdicts(run(SGD, scorer, loop(*body))) == [("missing-grad", severity)]


@pytest.mark.parametrize(("first", "severity"), [("read(asks[0], x, x)", "note"), ("asks[0](x)", "warning")])
def test_a_flat_softmax_whose_line_works_in_another_call_is_a_note(run, first, severity):
    attention = """
    asks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    optimizer.add_param_group({"params": asks.parameters()})
    def read(ask, x, source):
        return x + (ask(x) @ source.T).softmax(-1) @ source
    """
    body = f"h = {first}", "nn.functional.mse_loss(model(read(asks[1], h, h[:1])), y).backward()"
    assert verdicts(run(SGD, attention, loop(*body))) == [("dead-grad", severity)]


def test_a_saturated_sigmoid_is_told_to_rescale(run):
    finding = run(SGD, loop("hidden = (model[0](x) + 1000).sigmoid()", FROM_HIDDEN)).only("dead-grad")
    assert "saturated" in finding.help and "smooth" not in finding.help


def test_terms_that_only_a_logged_total_has(run):
    body = (
        "out = model(x)",
        "parts = [nn.functional.mse_loss(out, y), (out - x[:, :1].exp()).abs().mean()]",
        "sum(parts).item()",
        "parts[0].backward()",
    )
    assert run(SGD, loop(*body)).only("unused-loss").location.source == body[-1]


def test_a_logged_sum_that_lacks_a_trained_term_is_no_warning(run):
    body = (
        "hidden = model[:2](x)",
        "fit = nn.functional.mse_loss(model[2](hidden), y)",
        "(fit + 0.5 * hidden.abs().pow(3).mean()).item()",
        "(fit + hidden.square().mean(0).clamp(min=0.05).sum()).backward()",
    )
    assert run(SGD, loop(*body)).rules == []


DROPOUT = """
import threading
model.insert(2, nn.Dropout(0.2))
class OnThreads(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
    def forward(self, x):
        results, is_enabled = {}, torch.is_grad_enabled()
        def work(index, part):
            with torch.set_grad_enabled(is_enabled):
                results[index] = self.inner(part)
        for job in enumerate(x.chunk(2)):
            (thread := threading.Thread(target=work, args=job)).start()
            thread.join()
        return torch.cat([results[0], results[1]])
def penalty():
    point = x.clone().requires_grad_()
    return torch.autograd.grad(model(point).sum(), point, create_graph=True)[0].square().mean()
"""
VALIDATE = "    if step % 5 == 4:\n        model.eval()\n        with torch.no_grad(): model(x)\n"


@pytest.mark.parametrize(
    ("start", "total"), [("model = OnThreads(model)", "loss()"), ("", "loss() + loss() + loss() + penalty()")]
)
def test_nodes_of_other_threads_do_not_hide_an_eval_mode(run, start, total):
    finding = run(SGD, DROPOUT, start, loop(f"({total}).backward()", steps=20) + VALIDATE).only("wrong-mode")
    assert (finding.first_step, finding.count) == (6, 15)


def test_a_forward_pass_on_other_threads_is_not_said_to_skip_a_tensor(run):
    cut = "model[1].register_forward_hook(lambda module, given, result: result.detach()); model = OnThreads(model)"
    [finding] = run(SGD, DROPOUT, cut, loop("loss().backward()")).report.findings
    assert finding.rule == "missing-grad" and "never uses" not in finding.message


def test_a_note_that_turns_into_a_warning_is_announced_at_once(capsys):
    with gradwatch.watch():
        exec(SGD + DROPOUT + loop("loss().backward()", steps=200) + VALIDATE, {})
        assert "wrong-mode" in capsys.readouterr().err


@pytest.mark.parametrize(
    "test",
    [
        "p.grad is not None",
        "torch.is_tensor(p.grad)",
        "isinstance(p.grad, torch.Tensor)",
        "getattr(p, 'grad', None) is not None",
        "hasattr(p, 'grad')",
    ],
)
def test_asking_whether_there_is_a_gradient_does_not_use_it(run, test):
    body = "loss().backward()", f"found = [{test} for p in model.parameters()]", "optimizer.zero_grad()"
    assert run(SGD, loop(*body, steps=30)).rules == ["discarded-grad"]


@pytest.mark.parametrize("use", ["getattr(p, 'grad', None).norm()", "isinstance(p.grad.sum().item(), float)"])
def test_a_gradient_that_is_fetched_by_name_may_still_be_used(run, use):
    probe = "loss().backward()", f"found = [{use} for p in model.parameters()]", "optimizer.zero_grad()"
    assert run(SGD, loop(*probe, "(2 * loss()).backward()", steps=30)).report.findings == []


def test_a_node_of_another_thread_is_not_given_a_line_of_this_one(run):
    start = "model.append(nn.ConstantPad1d(1, 0.0)).append(nn.Softmax(1)); model = OnThreads(model)"
    body = "nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()"
    outcomes = []  # a new thread's numbers start from zero, as do those of a new process
    thread = threading.Thread(target=lambda: outcomes.append(run(SGD, DROPOUT, start, loop(body))))
    thread.start()
    thread.join()
    assert outcomes[0].only("wrong-activation").location.source == body


def test_a_trace_that_fills_up_ends_and_proves_nothing(run, monkeypatch):
    monkeypatch.setattr("gradwatch.observe.tracing.recorder.MOST_RECORDS", 20)
    [finding] = run(SGD, loop("[x + 1 for _ in range(30)]", CUT, FROM_HIDDEN, steps=50)).report.findings
    assert finding.severity == "note" and "unused, or the graph is cut" in finding.message
