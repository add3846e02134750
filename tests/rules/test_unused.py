"""`unused-loss`, `ignored-option` and `underflowed-grad`: what the program computes or sets, to no effect."""

import textwrap

import pytest
from programs import MODEL, SGD

HELPERS = """
def penalty():
    return model[0].weight.abs().sum()
def both():
    extra = model[0].weight.square().sum()
    return loss(), extra
class Holder:
    def outputs(self):
        self.aux_loss = model[2].weight.square().sum()
        return loss()
holder, kept = Holder(), []
"""


def program(body):
    lines = textwrap.indent(body.replace("; ", "\n"), "    ")
    return f"{SGD}{HELPERS}for step in range(80):\n    optimizer.zero_grad()\n{lines}\n    optimizer.step()\n"


FAULTS = {
    "never named again": ("dropped", "sparsity = penalty(); loss().backward()"),
    "left out of a pair": ("dropped", "total, extra = both(); total.backward()"),
    "left in an attribute": ("dropped", "holder.outputs().backward()"),
    "under any name": ("dropped", "l1 = penalty(); loss().backward()"),
    "overwritten": ("dropped", "total = penalty(); total = loss(); total.backward()"),
    "overwritten in a loop": (
        "next turn",
        "for scale in (1, 2):;     total = (model(x * scale) - y).square().mean(); total.backward()",
    ),
    "added late": ("only after", "total = loss(); total.backward(); total += penalty()"),
    "the wrong variable": ("not the one", "main = loss(); total = main + penalty(); main.backward(); total.item()"),
}
RIGHT = {
    "a metric": "out = model(x); error = (out - y).abs().mean(); out.square().mean().backward(); error.item()",
    "a rare metric": "error = model(x).abs().mean(); loss().backward(); if step == 50: print(error)",
    "a total for the log": "a, b = loss(), penalty(); a.backward(); b.backward(); (a + b).item()",
    "a warm-up": "total, extra = both(); if step > 40: total = total + extra; total.backward()",
    "the best of two": "min(loss(), penalty()).backward()",
    "a gap between two losses": "main = loss(); main.backward(); (main - model(y.expand(16, 4)).mean()).item()",
    "acting": "out, chance = model(x[0]), model(x[0]).sigmoid().log().sum(-1); loss().backward()",
    "a dropped metric": "out = model(x); a, _ = (out - y).square().mean(), (out - y).abs().mean(); a.backward()",
    "stacked": "torch.stack([loss(), penalty()]).sum().backward()",
    "differentiated": "torch.autograd.grad(penalty(), model[0].weight); loss().backward()",
}


@pytest.mark.parametrize("name", FAULTS)
def test_unused_losses(run, name):
    words, body = FAULTS[name]
    assert words in run(program(body)).only("unused-loss").message


@pytest.mark.parametrize("name", RIGHT)
def test_look_alikes_of_unused_losses(run, name):
    outcome = run(program(RIGHT[name]))
    assert not (outcome.rules if "dropped" in name else outcome.report.findings)


@pytest.mark.parametrize(
    "body",
    [
        "edges = nn.functional.l1_loss(model(x), x[:, :1]); loss().backward(); edges.item()",
        "out = {'main': loss()}; out['aux'] = penalty(); out['main'].backward()",
    ],
)
def test_a_loss_that_may_be_for_the_log_is_a_note(run, body):
    findings = run(program(body)).report.findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("unused-loss", "note")]


@pytest.mark.parametrize(("decay", "rules"), [(0, ["unused-loss"]), (0.01, [])])
def test_a_penalty_that_is_added_for_the_log_is_no_fault_if_the_optimizer_applies_it(run, decay, rules):
    text = program("total = loss(); total.backward(); total += 0.005 * model[0].weight.square().sum(); total.item()")
    assert run(text.replace("lr=0.01", f"lr=0.01, weight_decay={decay}")).rules == rules


def with_options(group="", line="pass", kind="torch.optim.Adam"):
    return f"""{MODEL}
class Own(torch.optim.Adam):
    def step(self):
        assert [group.get(name) for group in self.param_groups for name in ("decay", "other")]
        super().step()
optimizer = {kind}([{{"params": model[0].parameters(), {group}}}, {{"params": model[2].parameters()}}], lr=0.01)
first = optimizer.param_groups[0]
for step in range(20):
    {line}
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"group": "'learning_rate': 0.1"}, "learning_rate"),
        ({"group": "'weight_deacy': 0.1"}, "weight_deacy"),
        ({"group": "'lr_scale': 0.1"}, "lr_scale"),
        ({"group": "'wd': (conf := {'wd': 0.1})['wd']"}, "wd"),
        ({"line": "first['LR'] = 0.9**step; print(first['LR'])"}, "LR"),
        ({"line": "optimizer.weight_decay = 0.1"}, "weight_decay"),
        ({"line": "optimizer.defaults['lr'] = 0.9**step"}, "lr"),
    ],
)
def test_ignored_options(run, options, name):
    finding = run(with_options(**options)).only("ignored-option")
    assert name in finding.message and name in finding.location.source


@pytest.mark.slow
def test_an_ignored_option_is_found_after_many_optimizers_have_come_and_gone(run):
    program = """
    for step in range(2500):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        if step >= 2200:
            optimizer.lr = 0.5
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    """
    assert "optimizer.lr = 0.5" in run(MODEL, program).only("ignored-option").location.source


@pytest.mark.parametrize(
    "options",
    [
        {"group": "'name': 'body', 'layer': 0, 'decay': True"},
        {"group": "'learning_rate': 0.01"},
        {"group": "'lr_scale': 0.1", "line": "first['lr'] = 0.01 * first['lr_scale']"},
        {"group": "'wd': 0.1", "line": "model[0].weight.data.mul_(1 - 0.01 * first['wd'])"},
        {"group": "'wd': 0.1", "line": "first['wd'] = step / 99; model[0].weight.data.mul_(1 - first['wd'] / 99)"},
        {"group": "'decay': 0.1", "kind": "Own"},
        {"line": "optimizer.lr = 0.9**step; first['lr'] = optimizer.lr / 100"},
    ],
)
def test_look_alikes_of_ignored_options(run, options):
    assert run(with_options(**options)).report.findings == []


@pytest.mark.parametrize(
    ("dtype", "scale", "is_lost"), [("float16", 1, True), ("float16", 4096, False), ("bfloat16", 1, False)]
)
def test_underflow_under_autocast(run, dtype, scale, is_lost):
    loop = f"""
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(x.device.type, dtype=torch.{dtype}):
                value = 1e-7 * loss()
            (value * {scale}).backward()
            optimizer.step()
    """
    assert run(MODEL, loop).rules == ["underflowed-grad"] * is_lost
