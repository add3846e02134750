"""The Objective rules, on faults and on correct programs that resemble them."""

import textwrap

import pytest
from programs import need_saved_tensors

from gradwatch.fixes.patch import Patch

SET_UP = """
import torch, warnings
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
one, other, three, eight = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 3), nn.Linear(4, 8)
embed, rnn, head = nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 20)
conv = nn.Conv2d(2, 1, 1)
def predict(tokens): return head(rnn(embed(tokens))[0])
def ce(logits, labels, **options): return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)
def mixture(act): return (soft(three(-x))[..., None] * torch.stack([act(eight(x * n)) for n in (1, 2, 3)], 1)).sum(1)
def soft(logits): return logits.softmax(1)
def train(loss_of, steps=10):
    optimizer = None
    for step in range(steps):
        global x, y, labels, text, padded, real
        x, y, labels, text = torch.randn(8, 4), torch.randn(8), torch.randint(3, (8,)), torch.randint(1, 20, (8, 13))
        real = torch.arange(13) < torch.randint(3, 10, (8, 1))
        padded = text * real
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loss = loss_of()
        loss.backward()
        everything = nn.ModuleList([one, other, three, eight, embed, rnn, head, conv]).parameters()
        optimizer = optimizer or torch.optim.SGD([p for p in everything if p.grad is not None], lr=0.01)
        optimizer.step()
        optimizer.zero_grad()
"""
OBJECTIVE = ("broadcast-loss", "wrong-activation", "wrong-labels", "trained-target")


def found(run, loss, severities=("warning",)):
    report = run(SET_UP, f"train(lambda: {loss})").report
    return [finding for finding in report.findings if finding.rule in OBJECTIVE and finding.severity in severities]


@pytest.mark.parametrize(
    ("loss", "rule", "words"),
    [
        ("F.mse_loss(one(x), y)", "broadcast-loss", "shape (8, 1) is broadcast to (8, 8)"),
        ("F.l1_loss(one(x)[:, 0], y[:, None])", "broadcast-loss", "shape (8,) is"),
        ("F.smooth_l1_loss(one(x)[:, 0].unsqueeze(1), y)", "broadcast-loss", "shape (8, 1)"),
        ("(y - one(x)).abs().sum() / 8 + three(x).square().mean()", "broadcast-loss", "(8, 8)"),
        ("(1 - y.sign() * one(x)).relu().mean()", "broadcast-loss", "(8, 8)"),
        ("-(y.sigmoid() * one(x).sigmoid().log()).mean()", "broadcast-loss", "(8, 8)"),
        ("(F.cross_entropy(three(x), labels, reduction='none') * x[:, :1]).mean()", "broadcast-loss", "(8,)"),
        ("F.mse_loss(conv(torch.randn(8, 2, 3, 3)), torch.randn(8, 3, 3))", "broadcast-loss", "(8, 8, 3, 3)"),
        ("F.cross_entropy(three(x).softmax(1), labels, label_smoothing=0.1)", "wrong-activation", "applies another"),
        ("F.cross_entropy(three(x).softmax(1), x[:, :3].softmax(1))", "wrong-activation", "applies another"),
        (
            "-torch.distributions.Categorical(logits=three(x).softmax(1)).log_prob(labels).mean()",
            "wrong-activation",
            "another",
        ),
        (
            "F.binary_cross_entropy_with_logits(one(x).sigmoid()[:, 0], y.sigmoid())",
            "wrong-activation",
            "a sigmoid goes",
        ),
        ("F.cross_entropy(mixture(soft), labels)", "wrong-activation", "applies another"),
        ("F.cross_entropy((soft(three(x)) + soft(three(-x))) / 2, labels)", "wrong-activation", "applies another"),
        (
            "F.cross_entropy(torch.stack([soft(three(x)), soft(three(-x))]).mean(0), labels)",
            "wrong-activation",
            "another",
        ),
        ("F.cross_entropy(three(x).log_softmax(1).exp(), labels)", "wrong-activation", "applies another"),
        (
            "(lambda g: ce(sum(g[:, n, None] * soft(three(x * n)) for n in range(8))[None], labels))(soft(eight(x)))",
            "wrong-activation",
            "applies another",
        ),
        ("F.nll_loss(mixture(soft), labels)", "wrong-activation", "gets probabilities"),
        ("F.nll_loss(three(x) + three(-x), labels)", "wrong-activation", "raw result"),
        (
            "F.binary_cross_entropy_with_logits((one(x).sigmoid() * other(x).sigmoid())[:, 0], y.sigmoid())",
            "wrong-activation",
            "a sigmoid goes",
        ),
        (
            "F.binary_cross_entropy_with_logits(F.logsigmoid(one(x))[:, 0], y.sigmoid())",
            "wrong-activation",
            "log-sigmoid",
        ),
        ("F.nll_loss(three(x).softmax(1), labels)", "wrong-activation", "gets probabilities"),
        ("F.nll_loss(predict(text).flatten(0, 1), torch.randint(20, (104,)))", "wrong-activation", "raw result"),
        ("F.kl_div(three(x) / 2, x[:, :3].softmax(1), reduction='batchmean')", "wrong-activation", "`kl_div`"),
        ("F.kl_div(three(x).softmax(1), eight(x)[:, :3].softmax(1), reduction='sum')", "wrong-activation", "`kl_div`"),
        (
            "F.nll_loss(predict(text[:, :-1]).log_softmax(1).flatten(0, 1), text[:, 1:].flatten())",
            "wrong-activation",
            "axis 2",
        ),
        ("-three(x).log_softmax(0)[torch.arange(8), labels].mean()", "wrong-activation", "over axis 0"),
        ("F.cross_entropy(three(x), labels * 0 - 100, reduction='sum')", "wrong-labels", "every label is -100"),
        ("F.cross_entropy(three(x), labels * 0 + 2)", "wrong-labels", "every label is 2"),
        ("F.binary_cross_entropy_with_logits(one(x)[:, 0], y * 0)", "wrong-labels", "every label is 0"),
        ("F.cross_entropy(one(x), labels * 0)", "wrong-labels", "only one class"),
        ("ce(predict(text), text)", "wrong-labels", "is the input at t,"),
        ("ce(predict(text)[:, 1:], text[:, 1:])", "wrong-labels", "is the input at t,"),
        ("ce(predict(text[:, :-1])[:, :-1], text[:, 2:])", "wrong-labels", "is the input at t+2"),
        ("-predict(text).log_softmax(2).gather(2, text[..., None]).mean()", "wrong-labels", "is the input at t,"),
        ("ce(predict(padded[:, :-1]), padded[:, 1:])", "wrong-labels", "only repeat token 0"),
        ("ce(predict(padded.flip(1)[:, :-1]), padded.flip(1)[:, 1:])", "wrong-labels", "only repeat token 0"),
    ],
)
def test_a_fault_is_found(run, loss, rule, words):
    need_saved_tensors()
    [finding] = found(run, loss)
    assert finding.rule == rule and words in finding.message


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss(one(x), y[:, None])",
        "F.mse_loss(eight(x), y.expand(8, 8))",
        "(one(x) + eight(x) - torch.randn(8, 8)).square().mean()",
        "(one(x) * torch.randn(8, 8) - torch.randn(8, 8)).square().mean()",
        "(one(x)[:, 0, None] - y).abs().mean()",
        "F.softplus(one(x) - other(-x)[:, 0]).mean()",
        "(1 - (one(x) - other(-x).T)).relu().square().mean()",
        "-(-(one(x) - y).square()).exp().mean()",
        "((one(x) - y).square() * (1 - torch.eye(8))).mean()",
        "(one(x) - y).abs().amin(1).mean()",
        "(lambda s: (s - s.T - (y[:, None] - y)).square().mean())(one(x))",
        "(eight(x) * eight.bias).mean()",
        "(1 - one(x) + one(-x)[:, 0]).relu().square().mean()",
        "(y[:, None] - one(x)[:, 0].view(1, -1)).abs().mean()",
        "ce(head(rnn(torch.where(real[..., None], embed(text), 0))[0]), text.masked_fill(real, -100))",
        "F.cross_entropy(three(x).log_softmax(1), labels)",
        "F.cross_entropy(mixture(lambda logits: logits), labels)",
        "F.nll_loss(mixture(soft).log(), labels)",
        "F.nll_loss((three(x).log_softmax(1) + three(-x).log_softmax(1)) / 2, labels)",
        "F.cross_entropy(30 * soft(three(x)), labels)",
        "F.cross_entropy(5 * x[:, :3] + soft(three(x)), labels)",
        "F.binary_cross_entropy_with_logits((one(x).sigmoid() - other(x).sigmoid())[:, 0], y.sigmoid())",
        "F.binary_cross_entropy_with_logits((one(x).sigmoid() * other(x))[:, 0], y.sigmoid())",
        "F.cross_entropy(three(x).softmax(1).log(), labels)",
        "F.cross_entropy(three(x).softmax(1) * three(-x), labels)",
        "F.cross_entropy(three(x), labels) + (three(x).softmax(1).mean(0) * x[0, :3]).sum()",
        "1 + F.nll_loss(three(x).softmax(1), labels)",
        "(lambda z: F.nll_loss(z, labels) + z.logsumexp(1).mean())(three(x))",
        "F.nll_loss(F.logsigmoid(three(x)), labels)",
        "F.nll_loss(three(x).T.log_softmax(0).T, labels)",
        "F.nll_loss(predict(text[:, :-1]).log_softmax(2).transpose(1, 2), text[:, 1:])",
        "F.kl_div(three(x).log_softmax(1), eight(x)[:, :3].softmax(1), reduction='batchmean')",
        "(1 - F.one_hot(labels, 3) * three(x).softmax(1)).mean()",
        "(x[:, :3] - x[:, :3].softmax(1) * three(x)).square().mean()",
        "(x[:, :3] - F.one_hot(labels, 3) * three(x)).square().mean()",
        "F.binary_cross_entropy(one(x).sigmoid()[:, 0], (y > 0).float())",
        "0.3 * F.cross_entropy(three(x), labels) + 0.7 * F.cross_entropy(three(x), labels.flip(0))",
        "F.cross_entropy(torch.cat([one(x), three(x)], 1), labels * 0)",
        "F.cross_entropy(one(torch.randn(8, 2, 4))[..., 0], labels * 0)",
        "F.cross_entropy(three(x), labels * 0) + F.cross_entropy(three(x + 1), labels * 0 + 1)",
        "F.cross_entropy(three(x), labels) + F.cross_entropy(eight(x), labels * 0 - 100, reduction='sum')",
        "ce(predict(text[:, :-1]), text[:, 1:])",
        "ce(predict(text)[:, :-1], text[:, 1:])",
        "ce(predict(text)[:, 5:-1], text[:, 6:])",
        "ce(predict(text)[:, 1:-1], text[:, 2:])",
        "ce(head(rnn(F.pad(embed(text), (0, 0, 1, 0))[:, :-1])[0]), text)",
        "ce(head(rnn(embed(text).mean(1, keepdim=True).expand(-1, 13, -1))[0]), text)",
        "ce(head(rnn(rnn(embed(text))[0][:, -1:].repeat(1, 13, 1))[0]), text)",
        "ce(head(rnn(torch.zeros(8, 13, 8), rnn(embed(text))[1])[0]), text)",
        "ce(predict(padded), text.masked_fill(real, -100))",
        "ce(predict(text[:, :-2]), text[:, 1:-1]) + ce(predict(text[:, :-2]), text[:, 2:])",
        "ce(predict(padded[:, :-1]), padded[:, 1:], ignore_index=0)",
        "(ce(predict(padded[:, :-1]), padded[:, 1:], reduction='none') * real[:, 1:].flatten()).mean()",
        "ce(predict(padded[:, :-1]), padded[:, 1:], weight=(torch.arange(20) > 0).float())",
    ],
)
def test_a_correct_loss_gets_no_warning(run, loss):
    assert found(run, loss) == []


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        ("F.smooth_l1_loss(one(x), y[:, None] + one(-x))", 1),
        ("(y[:, None] + 0.9 * one(-x) - one(x)).square().mean()", 1),
        ("F.mse_loss(one(x), other(x))", 0),
        ("F.mse_loss(one(x), y[:, None] + one(-x).detach())", 0),
    ],
)
def test_a_target_with_a_gradient_is_a_note(run, loss, count):
    assert [(finding.rule, finding.tensors) for finding in found(run, loss, ("warning", "note"))] == [
        ("trained-target", ("one.weight", "one.bias"))
    ] * count


def test_a_loss_for_each_time_step_may_end_in_ignored_ones(run):
    terms = "F.cross_entropy(three(x), labels if t < 5 else labels * 0 - 100, reduction='sum') for t in range(2000)"
    assert run(SET_UP, f"train(lambda: sum({terms}), 3)").report.findings == []


def test_a_mixture_has_the_floor_of_one_softmax(run):
    [finding] = found(run, "F.cross_entropy(mixture(soft), labels)")
    assert finding.evidence == "with 8 classes, a cross-entropy cannot fall below 1.27"


@pytest.mark.parametrize(("layer", "rules"), [("one", ["wrong-labels"]), ("three", [])])
def test_a_classifier_of_one_class_that_refuses_its_label(run, layer, rules):
    outcome = run(SET_UP, f"train(lambda: F.cross_entropy({layer}(x), labels * 0 + 3))", raises=IndexError)
    assert outcome.rules == rules and all(
        "nn.Linear(4, 1)" in found.location.source for found in outcome.report.findings
    )


def test_labels_beyond_the_first_thousands_count_too(run):
    labels = "torch.tensor([-100] * 19_999 + [{}])"
    loss = f"F.cross_entropy(three(torch.randn(20_000, 4)), {labels}, reduction='sum')"
    need_saved_tensors()
    assert [finding.message[:17] for last in (-100, 2) for finding in found(run, loss.format(last))] == [
        "every label is -1",
        "every label is 2",
    ]


def test_one_class_is_withdrawn_when_another_comes(run):
    program = "steps = iter(range(99))\ntrain(lambda: F.cross_entropy(three(x), labels * (next(steps) > 70)), 80)"
    assert run(SET_UP, program).rules == []


def test_a_frozen_embedding_does_not_hide_the_shift(run):
    need_saved_tensors()
    transformers = pytest.importorskip("transformers")
    program = """
        import transformers
        config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, n_positions=16)
        model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
        optimizer = torch.optim.SGD(model.transformer.h.requires_grad_().parameters(), lr=0.1)
        for _ in range(4):
            text = torch.randint(20, (4, 12))
            model(labels=text[:, 1:].contiguous(), input_ids=text[:, :-1]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    assert transformers and "t+2" in run(SET_UP, program).only("wrong-labels").message


def test_reading_the_graph_runs_no_saved_tensor_hook(run):
    program = """
        unpacked = []
        def hooked():
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: unpacked.append(1) or t):
                return ce(predict(text[:, :-1]), text[:, 1:]) + (x[:, :3] - x[:, :3] * three(x)).mean()
        train(hooked, 3)
    """
    plain = {}
    exec(SET_UP + textwrap.dedent(program), plain)
    assert len(run(SET_UP, program).variables["unpacked"]) == len(plain["unpacked"]) > 0


def test_a_long_run_reads_few_graphs_and_a_large_graph_in_part(run, monkeypatch):
    from gradwatch.observe import plain_graph

    sizes, read = [], plain_graph.read
    monkeypatch.setattr(plain_graph, "read", lambda *args: (sizes.append(len(args[2])), read(*args))[1])
    run(SET_UP, "train(lambda: F.cross_entropy(three(x), labels), 1000)")
    assert 4 < len(sizes) < 20
    outcome = run(SET_UP, "train(lambda: F.mse_loss(sum([one(x)] * 8000), y), 1)")
    assert sizes[-1] == 5000 and outcome.rules == ["broadcast-loss"]


@pytest.mark.parametrize(
    ("lines", "patched"),
    [
        ("loss = F.mse_loss(one(x), y)", "loss = F.mse_loss(one(x).squeeze(1), y)"),
        (
            "loss = F.mse_loss(y[:, None], 2 * one(x)[:, 0])",
            "loss = F.mse_loss(y[:, None], (2 * one(x)[:, 0]).unsqueeze(1))",
        ),
        ("loss = (one(x) - y).square().mean()", None),
        ("loss = F.cross_entropy(F.softmax(three(x), 1), labels)", "loss = F.cross_entropy(three(x), labels)"),
        ("p = three(x).softmax(1)\nloss = F.cross_entropy(p, labels)", "p = three(x)\n"),
        ("p = three(x).softmax(1)\nloss = F.cross_entropy(p, labels)\nsure = p.max()", None),
        ("p = three(x).softmax(1)\nloss = F.nll_loss(p, labels)", "p = three(x).log_softmax(1)"),
        ("loss = F.nll_loss(three(x), labels)", "loss = F.cross_entropy(three(x), labels)"),
        ("loss = F.nll_loss(F.log_softmax(three(x), dim=0), labels)", "F.log_softmax(three(x), dim=1)"),
    ],
)
def test_patches(run, lines, patched):
    need_saved_tensors()
    body = "".join(f"    {line}\n" for line in lines.splitlines())
    [finding] = run(SET_UP, f"def compute():\n{body}    return loss\ntrain(compute, 3)").report.findings
    texts = [data.decode() for data in Patch([finding]).new.values()]
    assert len(texts) == (patched is not None)
    for text in texts:
        assert patched in text and run(text).report.findings == []
