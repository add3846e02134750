"""The experiments: what they find, what they leave alone, and that they leave no trace."""

import textwrap
from pathlib import Path

import pytest
import torch
from programs import need_saved_tensors

SET_UP = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
net = nn.ModuleDict(dict(
    embed=nn.Embedding(20, 8), place=nn.Embedding(9, 8), lift=nn.Linear(4, 8), head=nn.Linear(8, 20),
    gru=nn.GRU(8, 8, batch_first=True), gru_t=nn.GRU(8, 8), lstm=nn.LSTM(8, 8, batch_first=True), lstm_t=nn.LSTM(8, 8),
    raw=nn.LSTM(4, 8, 2), raw_b=nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True), raw_gru=nn.GRU(4, 8),
    both=nn.GRU(8, 4, batch_first=True, bidirectional=True), conv=nn.Conv1d(8, 8, 3), norm=nn.BatchNorm1d(8),
    layer=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), layer_t=nn.TransformerEncoderLayer(8, 2, 16),
    layer_u=nn.TransformerEncoderLayer(8, 2, 16), mid=nn.Linear(8, 8),
))
globals().update(net)
causal = nn.Transformer.generate_square_subsequent_mask(9)
def ce(logits, labels, **options): return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
def lm(body): return ce(head(body(embed(text[:, :-1]))), text[:, 1:])
def classify(h): return ce(head(h), y)
def attend(h, mask): return h + ((mid(h) @ h.mT).masked_fill(~mask, -1e9).softmax(-1)) @ h
def by_hand(logits, labels): return (logits.logsumexp(2) - logits.gather(2, labels[..., None])[..., 0]).mean()
def dropped(tokens): return tokens.masked_fill(torch.rand(tokens.shape) < 0.1, 0)
def train(loss_of, batch=6, steps=4):
    optimizer = None
    for step in range(steps):
        global x, y, text
        x, y, text = torch.randn(batch, 9, 4), torch.randint(20, (batch,)), torch.randint(20, (batch, 10))
        loss_of().backward()
        optimizer = optimizer or torch.optim.SGD([p for p in net.parameters() if p.grad is not None], lr=0.01)
        optimizer.step()
        optimizer.zero_grad()
"""
EXPERIMENTS = ("leaked-label", "mixed-samples", "unused-samples", "wrong-backward")


@pytest.fixture(autouse=True)
def _needs():
    need_saved_tensors()


def check(run, *parts):
    report = run(SET_UP, *parts, experiments=True).report
    warnings = [finding for finding in report.findings if finding.rule in EXPERIMENTS and finding.severity != "note"]
    return warnings, {experiment.rule: experiment.outcome for experiment in report.experiments}


@pytest.mark.parametrize("batch", [6, 8])
@pytest.mark.parametrize(
    ("loss", "rule", "words"),
    [
        ("lm(layer)", "leaked-label", "attention"),
        ("lm(lambda h: layer(h, causal.T))", "leaked-label", "attention"),
        ("lm(lambda h: attend(h, torch.ones(9, 9).tril(1) > 0))", "leaked-label", "attention"),
        ("lm(lambda h: layer(both(h)[0], causal))", "leaked-label", "recurrent"),
        ("lm(lambda h: gru(conv(F.pad(h.mT, (1, 1))).mT)[0])", "leaked-label", "convolution"),
        ("by_hand(head(layer(embed(text[:, :-1]))), text[:, 1:])", "leaked-label", "attention"),
        ("ce(head(layer(embed(dropped(text[:, :-1])))), text[:, 1:])", "leaked-label", "attention"),
        (
            "ce(head(layer(embed(text[:, :-1]))[text[:, 1:] > 2]), text[:, 1:][text[:, 1:] > 2])",
            "leaked-label",
            "attention",
        ),
        ("lm(layer) + torch.empty(0, requires_grad=True).sum()", "leaked-label", "attention"),
        ("lm(lambda h: F.group_norm(h.mT, 2).mT)", "leaked-label", "later positions"),
        ("classify(lstm_t(lift(x))[0][:, -1])", "mixed-samples", "`LSTM` runs along the batch"),
        ("lm(lambda h: lstm_t(h)[0])", "mixed-samples", "`LSTM` runs along the batch"),
        ("classify(raw(x)[0].mean(1))", "mixed-samples", "`LSTM` runs along the batch"),
        ("classify(raw_gru(x)[0][:, -1])", "mixed-samples", "`GRU` runs along the batch"),
        ("classify(layer_u(layer_t(embed(text))).mean(1))", "mixed-samples", "`MultiheadAttention` runs"),
        ("classify(layer_t(gru(embed(text))[0])[:, 0])", "mixed-samples", "`MultiheadAttention` runs"),
        ("classify(raw_b(x)[1][0][-2:].reshape(len(x), 8))", "mixed-samples", "is viewed as"),
        ("classify(gru_t(lift(x).view(9, -1, 8))[0][-1])", "mixed-samples", "is viewed as"),
        ("classify(raw_gru(x.view(9, -1, 4))[0][-1])", "mixed-samples", "before the first layer"),
        ("classify(lift(x[:, 0]).softmax(0) * lift(x[:, 1]))", "mixed-samples", "a softmax runs over axis 0"),
        ("F.mse_loss(norm(lstm_t(lift(x))[0][:, -1]), torch.ones(len(x), 8))", "mixed-samples", "`LSTM`"),
        ("ce(head(lift(x[:, 0])), y, reduction='none')[-1]", "unused-samples", "of each batch"),
        ("next(row.square().sum() for row in lift(x[:, 0]))", "unused-samples", "only row 0"),
        ("ce(head(lift(x[:, 0]))[:1], y[:1])", "unused-samples", "only row 0"),
        ("[row.square().sum() for row in lift(x[:, 0])][-1]", "unused-samples", "of each batch"),
    ],
)
def test_a_fault_is_found(run, loss, rule, words, batch):
    [finding], outcomes = check(run, f"train(lambda: {loss}, {batch})")
    assert finding.rule == rule and words in finding.message and outcomes[rule] == "failed"


@pytest.mark.parametrize("batch", [2, 8, 9])
@pytest.mark.parametrize(
    "loss",
    [
        "lm(lambda h: layer(h + place(torch.arange(9)), causal))",
        "lm(lambda h: layer_t(h.transpose(0, 1), causal).transpose(0, 1))",
        "lm(lambda h: norm(conv(F.pad(h.mT, (2, 0)))).mT)",
        "lm(lambda h: lstm(attend(h, torch.ones(9, 9).tril() > 0))[0])",
        "by_hand(head(layer(embed(text[:, :-1]), causal)), text[:, 1:])",
        "ce(head(layer(embed(dropped(text[:, :-1])), causal)), text[:, 1:])",
        "ce(head(gru_t(embed(text.T[:-1]))[0]), text.T[1:])",
        "ce(head(layer(embed(text[:, :-1]), causal.masked_fill(torch.arange(9) < 4, 0)))[:, 3:], text[:, 4:])",
        "(ce(head(layer(embed(text[:, :-1]), causal.masked_fill(torch.arange(9) < 6, 0))), text[:, 1:],"
        " reduction='none').view(-1, 9) * (torch.arange(9) > 4)).mean()",
    ],
)
def test_a_sound_language_model_passes(run, loss, batch):
    warnings, outcomes = check(run, f"train(lambda: {loss}, {batch})")
    assert warnings == [] and outcomes["mixed-samples"] == outcomes["unused-samples"] == "passed"
    assert outcomes["leaked-label"] == "passed" or batch == 2


@pytest.mark.parametrize("batch", [8, 9])
@pytest.mark.parametrize(
    ("loss", "outcome"),
    [
        ("classify(raw(x.transpose(0, 1))[0][-1])", "passed"),
        ("classify(raw(x.transpose(0, 1).contiguous())[1][0][-1])", "passed"),
        ("classify(raw_b(x)[1][0][-2:].transpose(0, 1).flatten(1))", "passed"),
        ("classify(layer_t(lift(x).transpose(0, 1))[0])", "passed"),
        ("classify(lift(x.flatten(0, 1)).view(len(x), 9, 8).mean(1))", "passed"),
        ("(lambda h: classify(h / h.norm(dim=0) - h.mean(0)))(lift(x[:, 0]))", "passed"),
        ("ce(head(layer(embed(text))), text.flip(1))", "passed"),
        ("(lambda w: ce(head(gru_t(embed(w[:-1]))[0]), w[1:]))(text.flatten()[:17].unfold(0, 7, 1))", "passed"),
        ("classify(gru(lift(x).flip(0))[0][:, -1].flip(0))", "passed"),
        ("(lambda h: classify(0.7 * h + 0.3 * h.roll(1, 0)))(lstm(lift(x))[0][:, -1])", "skipped"),
        ("(lambda h: classify(gru(0.7 * h + 0.3 * h.roll(1, 0))[0][:, -1]))(lift(x))", "skipped"),
        ("(lambda h: ce(h @ h.roll(1, 1).T, torch.arange(len(x))))(layer(lift(x)).mean(1))", "skipped"),
        ("(lambda h: ce(h @ h.roll(1, 1).T, torch.arange(len(x))))(gru_t(lift(x).transpose(0, 1))[0][-1])", "skipped"),
        ("classify(torch.rand(len(x), len(x)) @ lift(x[:, 0]))", "skipped"),
        ("classify(layer_t(gru(lift(x))[0][:, -1:])[:, 0])", "skipped"),
        ("classify(gru(lift(x).mean(1))[0])", "skipped"),
        ("(lambda h: classify(h.softmax(0) @ (h.softmax(0).T @ h)))(lift(x[:, 0]))", "skipped"),
        ("classify(layer_u(layer_t(lift(x)).transpose(0, 1)).mean(0))", "skipped"),
        ("(lambda h: classify((h.softmax(0) * h).view(-1, 9, 8).mean(1)))(lift(x).flatten(0, 1))", "skipped"),
    ],
)
def test_samples_may_meet_by_design(run, loss, outcome, batch):
    warnings, outcomes = check(run, f"train(lambda: {loss}, {batch})")
    assert warnings == [] and outcomes["mixed-samples"] == outcome


@pytest.mark.parametrize(
    "loss",
    [
        "ce(head(lift(x[:, 0])), y, reduction='none').max()",
        "ce(head(lift(x[:, 0])), y, reduction='none')[next(rows)]",
        "ce(head(lift(x[:, 0]))[:3], y[:3])",
        "classify(lift(x.transpose(0, 1))[-1])",
        "lift(x[:, 0])[0].sum() + lift(x[:, 1]).square().sum()",
    ],
)
def test_rows_may_be_left_out_by_design(run, loss):
    assert check(run, "rows = iter(range(9))", f"train(lambda: {loss})")[0] == []


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        ("embed(text).square().mean()", "no integer labels"),
        ("classify(lift(x[:, 0]))", "no tokens"),
        ("ce(head(layer(embed(text))), text)", "at their own positions"),
        ("ce(head(layer(embed(text))), text.flip(0))", "not seen to be later tokens"),
        ("(lambda runs: ce(head(layer(embed(dropped(runs)))), runs))(text.repeat_interleave(8, 1))", "not seen to be"),
    ],
)
def test_a_skipped_leak_test_gives_its_reason(run, loss, reason):
    leaks, *_ = run(SET_UP, f"train(lambda: {loss})", experiments=True).report.experiments
    assert leaks.outcome == "skipped" and reason in leaks.detail


@pytest.mark.parametrize("states", ["gru(embed(text))[0][0]", "gru_t(embed(text.T))[0][:, 0]"])
def test_a_tagger_may_take_one_sentence_at_a_time(run, states):
    report = run(SET_UP, f"train(lambda: ce(head({states}), text[0] % 3), 1)", experiments=True).report
    assert report.findings == []


def test_the_linear_node_of_mps_is_known(run):
    """With a kernel of its own, as on MPS, `linear` gets a node of its own."""

    def linear(x, weight, bias=None):
        return x @ weight.T + (0 if bias is None else bias)

    def backward(x, grad, weight, wanted):
        rows = grad.reshape(-1, len(weight))
        return grad @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)

    if torch.zeros(1).device.type != "cpu":
        pytest.skip("the kernels are the CPU's")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", linear, "CPU")
        library.impl("linear_backward", backward, "CPU")
        assert torch.nn.Linear(2, 2)(torch.ones(3, 2)).grad_fn.name() == "LinearBackward0"
        [finding], _ = check(run, "train(lambda: classify(lift(x).softmax(0).mul(lift(-x)).sum(1)))")
        raw = run(SET_UP, "train(lambda: F.nll_loss(head(lift(x[:, 0])), y))")
    assert finding.rule == "mixed-samples" and raw.rules == ["wrong-activation"]


@pytest.mark.parametrize(("factor", "outcome"), [(3, "passed"), (2, "failed")])
def test_an_operator_of_torch_library_is_tested_too(run, factor, outcome):
    program = f"""
        @torch.library.custom_op("experiments::cube{factor}", mutates_args=())
        def cube(a: torch.Tensor, *, shift: float) -> torch.Tensor:
            return a**3 + shift
        def keep(ctx, inputs, keyword_only_inputs, output):
            ctx.save_for_backward(*inputs)
        cube.register_autograd(lambda ctx, g: {factor} * g * ctx.saved_tensors[0] ** 2, setup_context=keep)
        train(lambda: classify(cube(lift(x[:, 0]), shift=1.0)), 8, 1)
    """
    warnings, outcomes = check(run, program)
    assert outcomes["wrong-backward"] == outcome and all("experiments::cube" in found.message for found in warnings)


def test_a_function_is_tested_on_a_device_without_float64(run, monkeypatch):
    def to(tensor, *args, original=torch.Tensor.to, **kwargs):
        if any(arg is torch.float64 for arg in args):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return original(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", to)
    assert check(run, custom("a * b", "g * a, g * b"))[1]["wrong-backward"] == "failed"


def custom(forward, backward):
    return f"""
        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx, a, b):
                ctx.save_for_backward(a, b)
                return {forward}
            @staticmethod
            def backward(ctx, g):
                a, b = ctx.saved_tensors
                return {backward}
        train(lambda: classify(Custom.apply(lift(x[:, 0]), lift(x[:, 1]))), 8, 1)
    """


@pytest.mark.parametrize(
    ("forward", "backward", "outcome"),
    [
        ("a * b", "g * b, g * a", "passed"),
        ("a.relu() + b.abs()", "g * (a > 0), g * b.sign()", "passed"),
        ("a.float().tanh() * b.float()", "g * b / a.cosh() ** 2, g * a.tanh()", "passed"),
        ("F.gelu(a) + b", "g * (torch.sigmoid(1.702 * a) * (1 + 1.702 * a * torch.sigmoid(-1.702 * a))), g", "passed"),
        ("a.softmax(1) + b", "a.softmax(1) * (g - (g * a.softmax(1)).sum(1, True)), g", "passed"),
        ("a * b", "g * a, g * b", "failed"),
        ("a - b.sin()", "g, g * b.cos()", "failed"),
        ("a.square() + b", "g * a, g", "failed"),
        ("a.relu().square() + b", "2 * g * a * (a < 0), g", "failed"),
        ("a.softmax(1) + b", "g * a.softmax(1) * (1 - a.softmax(1)), g", "failed"),
        ("a.sigmoid() + b", "g * a * (1 - a), g", "failed"),
        ("a.sign() * a.abs().mean() + b", "g * 9 / (1 + a.abs()), g", "skipped"),
        ("a.round() + b", "g, g", "skipped"),
        ("a.clamp(-0.3, 0.3) + b", "g, g", "skipped"),
        ("a.sign() * a.abs().mean()", "g * (2 - 2 * a.abs()).relu(), 0 * g", "skipped"),
        ("a * b", "g * b, None", "skipped"),
        ("a * b", "F.normalize(g * b), g * a", "skipped"),
        ("a.exp() + b", "g * a.clamp(max=0).exp(), g", "skipped"),
        ("a.clone()", "-g, None", "skipped"),
    ],
)
def test_a_custom_backward_is_compared_with_its_forward(run, forward, backward, outcome):
    warnings, outcomes = check(run, custom(forward, backward))
    assert (outcomes["wrong-backward"], len(warnings)) == (outcome, outcome == "failed")


SIDE_EFFECTS = """
    import random
    calls, count, noise = [], 0, torch.Generator().manual_seed(1)
    class Reusing(torch.autograd.Function):
        seen = 0
        @staticmethod
        def forward(ctx, a):
            calls.append(random.random())
            ctx.save_for_backward(a.cos())
            return a.sin()
        @staticmethod
        def backward(ctx, g):
            global count
            count, Reusing.seen = count + 1, Reusing.seen + 1
            print("backward", torch.rand((), generator=noise), torch.rand(()))
            return ctx.saved_tensors[0].mul_(g)
    random.seed(0)
    mid.register_forward_hook(lambda *args: calls.append(0))
    lift.register_full_backward_hook(lambda *args: calls.append(1))
    def block(h):
        return F.dropout(norm(mid(h))).tanh()
    def compute():
        h = Reusing.apply(lift(x[:, 0].requires_grad_()))
        h.register_hook(lambda g: calls.append(g.sum().item()))
        h.retain_grad()
        kept.append(h)
        return classify(checkpoint(block, h, use_reentrant=False))
    kept = []
    train(compute)
    print(calls, count, Reusing.seen, [h.grad.sum() for h in kept], random.random())
"""


def test_a_plain_watch_runs_none_of_the_programs_code_until_it_has_ended(run, capsys):
    plain = {"__name__": "__main__"}
    exec(SET_UP + textwrap.dedent(SIDE_EFFECTS), plain)
    printed, state = capsys.readouterr().out, torch.get_rng_state()
    outcome = run(SET_UP, SIDE_EFFECTS, experiments=True)
    *on_the_graph, backward = outcome.report.experiments
    assert [(experiment.outcome, "`gradwatch check`" in experiment.detail) for experiment in on_the_graph] == [
        ("skipped", True)
    ] * 3
    assert backward.outcome == "passed"
    assert capsys.readouterr().out == printed and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(outcome.variables["net"].state_dict(), plain["net"].state_dict(), rtol=0, atol=0)


def test_a_function_is_not_run_again_beside_a_thread_of_the_programs(run):
    thread = """
        import threading
        done = threading.Event()
        threading.Thread(target=lambda: done.wait(), daemon=True).start()
    """
    outcome = run(SET_UP, thread, custom("a * b", "g * a, g * b"), experiments=True)
    outcome.variables["done"].set()
    assert outcome.rules == [] and "`gradwatch check`" in outcome.report.experiments[-1].detail


def test_a_function_with_a_setup_context_is_tested_too(run):
    program = """
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda a: a * a)
            setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
            backward = staticmethod(lambda ctx, g: 3 * g * ctx.saved_tensors[0])
        train(lambda: classify(Square.apply(lift(x[:, 0]))), 8, 1)
    """
    [finding], _ = check(run, program)
    assert "1.5 times its gradient" in finding.message


def test_a_saved_tensor_whose_memory_is_away_is_not_read(run):
    program = """
        def offloaded():
            h = lift(x[:, 0]).tanh()
            copy, result = h.detach().clone(), classify(h + 1)
            h.untyped_storage().resize_(0)
            def fetch(grad):
                h.untyped_storage().resize_(copy.untyped_storage().nbytes())
                h.data.copy_(copy)
            h.register_hook(fetch)
            return result
        train(offloaded)
    """
    report = run(SET_UP, program, experiments=True).report
    assert all("freed the memory" in experiment.detail for experiment in report.experiments[:3])


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("train(lambda: lm(lambda h: checkpoint(layer, h, use_reentrant=True)))", "reentrant"),
        ("with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t): train(lambda: lm(layer))", "check"),
        ("train(lambda: lm(torch.compile(mid, backend='aot_eager')))", "compiled"),
    ],
)
def test_an_unsafe_experiment_is_skipped_with_its_reason(run, lines, reason):
    report = run(SET_UP, lines, experiments=True).report
    assert [(experiment.outcome, reason in experiment.detail) for experiment in report.experiments[:3]] == [
        ("skipped", True)
    ] * 3


def test_a_frozen_embedding_does_not_hide_a_leak(run):
    model = "model = nn.Sequential(embed.requires_grad_(False), layer, head)"
    [finding], _ = check(run, model, "train(lambda: ce(model(text[:, :-1]), text[:, 1:]))")
    assert finding.rule == "leaked-label"


def test_one_batch_whose_sizes_agree_by_chance_is_no_failure(run):
    layers = "layers = iter([gru_t, gru, gru, gru])"
    warnings, outcomes = check(run, layers, "train(lambda: classify(next(layers)(lift(x))[0][:, -1]))")
    assert (warnings, outcomes["mixed-samples"]) == ([], "skipped")


def test_a_plain_watch_runs_none(run):
    report = run(SET_UP, custom("a * b", "g * a, g * b"), "train(lambda: lm(layer))", thorough=True).report
    assert report.experiments == [] and not {finding.rule for finding in report.findings} & set(EXPERIMENTS)


def test_the_example_leaks_and_its_repair_passes(run):
    text = (Path(__file__).parents[2] / "examples" / "leaky_mask.py").read_text("utf-8").replace("201", "11")
    assert "scaled_dot_product_attention" in run(text, experiments=True).only("leaked-label").location.source
    report = run(text.replace("diagonal=1", "diagonal=0"), experiments=True).report
    assert not report.findings and [experiment.outcome for experiment in report.experiments] == ["passed"] * 3 + [
        "skipped"
    ]


@pytest.mark.parametrize(("rows", "words"), [(":3", "rows 0 to 2 of"), ("1::2", "rows 1 to 5 in steps of 2 of")])
def test_a_slice_of_the_batch_is_a_note_that_names_its_rows(run, rows, words):
    program = f"train(lambda: ce(head(lift(x[:, 0])), y, reduction='none')[{rows}].mean())"
    [finding] = [
        found for found in run(SET_UP, program, experiments=True).report.findings if found.rule == "unused-samples"
    ]
    assert (finding.severity, finding.message) == ("note", f"only {words} each batch get a gradient")
