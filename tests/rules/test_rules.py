import io
import os
import re
from pathlib import Path

import pytest
from programs import MODEL, SGD, need_saved_tensors

from gradwatch.experiments.rules import EXPERIMENT_RULES
from gradwatch.rules.engine.examples import changed
from gradwatch.run.catalog import RULES

IN_PROCESS = [name for name in RULES if name != "unsynced-grad"]  # that one's examples run in test_distributed.py
CRASHES = (RuntimeError, AttributeError, TypeError, ValueError)
NEED_SAVED_TENSORS = ("flat-loss", "wrong-labels", "leaked-label", "mixed-samples", "unused-samples")
LENGTHS = re.compile(r"(?m)(^for \w+ in range\(|total_iters=(?=\d\d))(\d+)(?=\))")
SEEDED = "import torch; torch.manual_seed(0)"
SNAPSHOTS = Path(__file__).parent / "snapshots"


@pytest.fixture(autouse=True)
def _needs_autocast(request, device):
    if device == "sim" and "underflowed-grad" in request.node.name:
        pytest.skip("the simulated device has no autocast")


@pytest.mark.parametrize("name", IN_PROCESS)
def test_the_wrong_example_gets_its_rule_and_reads_as_recorded(run, device, name):
    """Run with UPDATE_SNAPSHOTS=1 to record, and read the diff."""
    if name in NEED_SAVED_TENSORS or name == "retained-graph":  # whose evidence counts their bytes
        need_saved_tensors()
    outcome = run(SEEDED, RULES[name].wrong, raises=CRASHES, experiments=RULES[name] in EXPERIMENT_RULES)
    [finding] = outcome.report.findings if RULES[name].severity == "note" else [outcome.only(name)]
    assert finding.rule == name
    if device != "cpu":
        return
    text = io.StringIO()
    print(f"{finding.severity}: {finding.message}\n  at: {finding.location.source}", file=text)
    for event in finding.events:
        print(f"  {event.kind}: {event.text}\n    {event.location.source}", file=text)
    print("evidence:", re.sub(r"\d[\d.,e+-]*", "N", finding.evidence or "none"), f"\nhelp: {finding.help}", file=text)
    snapshot = SNAPSHOTS / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(text.getvalue(), encoding="utf-8")
    assert text.getvalue() == snapshot.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", IN_PROCESS)
def test_the_right_example_is_clean(run, name):
    report = run(SEEDED, RULES[name].right, experiments=RULES[name] in EXPERIMENT_RULES).report
    assert report.backwards and not report.findings


@pytest.mark.parametrize("name", IN_PROCESS)
def test_the_examples_hold_beyond_the_first_sampled_steps(run, name):
    def lengthened(example):
        return re.sub(LENGTHS, lambda found: f"{found[1]}{max(int(found[2]), 90)}", example)

    if name in NEED_SAVED_TENSORS:
        need_saved_tensors()
    options = {"raises": CRASHES, "experiments": RULES[name] in EXPERIMENT_RULES}
    wrong, right = (run(SEEDED, lengthened(text), **options) for text in (RULES[name].wrong, RULES[name].right))
    ends_as = "nonfinite-loss" if name == "diverging-loss" else name  # by then it has left the range of float32
    assert ends_as in [finding.rule for finding in wrong.report.findings] and right.rules == []


@pytest.mark.parametrize(
    "clear",
    [
        "model.zero_grad()",
        "optimizer.zero_grad(set_to_none=False)",
        "for p in model.parameters(): p.grad = None",
        "for p in model.parameters(): del p.grad",
        "for p in model.parameters(): p.grad.zero_()",
        "for p in model.parameters(): p.grad.data.zero_()",
        "for p in model.parameters(): p.grad *= 0",
        "for p in model.parameters(): p.grad = torch.zeros_like(p)",
    ],
)
def test_every_way_to_clear_counts(run, clear):
    report = run(SGD, f"for _ in range(300):\n  loss().backward()\n  optimizer.step()\n  {clear}").report
    assert (report.findings, report.backwards, report.updates) == ([], 300, 300)
    assert [cohort.clears for cohort in report.tensors] == [300]


@pytest.mark.parametrize(
    "update",
    [
        "with torch.no_grad(): w -= 0.001 * w.grad",
        "with torch.no_grad(): w[...] = w - 0.001 * w.grad",
        "w.data -= 0.001 * w.grad",
        "w.data = w.data - 0.001 * w.grad",
    ],
)
@pytest.mark.parametrize("clears", [True, False])
def test_every_way_to_update_counts(run, update, clears):
    outcome = run(f"""
        import torch
        w = torch.ones(3, requires_grad=True)
        for _ in range(300):
            (w - 3).square().sum().backward()
            {update}
            {"w.grad.zero_()" * clears}
    """)
    assert outcome.report.updates == 300
    assert [(f.rule, f.first_step, f.count) for f in outcome.report.findings] == [("stale-grad", 2, 299)] * (not clears)


@pytest.mark.parametrize(
    "cut",
    [
        "hidden.detach()",
        "hidden.data",
        "torch.tensor(hidden.tolist())",
        "nn.functional.one_hot(hidden.argmax(1), 8).float()",
        "torch.distributions.Normal(hidden, 1.0).sample()",
        "torch.autograd.Variable(hidden)",
        "hidden.mean().item() * torch.ones(16, 8)",
    ],
)
def test_a_missing_gradient_is_blamed_on_the_cut(run, cut):
    finding = run(
        SGD,
        f"""
        for _ in range(5):
            optimizer.zero_grad()
            hidden = model[:2](x)
            passed = {cut}
            total = model[2](passed).square().mean()
            total.backward()
            optimizer.step()
            logged = total.item()
        """,
    ).only("missing-grad")
    assert (finding.location.source, finding.tensors) == (f"passed = {cut}", ("model.0.weight", "model.0.bias"))


@pytest.mark.parametrize(
    ("lines", "blamed"),
    [
        ("out = model(x).detach()", "out = model(x).detach()"),
        ("with torch.no_grad():\n    out = model(x)", "with torch.no_grad():"),
        ("def predict():\n    return model(x).argmax(1)\nout = predict().float()", "return model(x).argmax(1)"),
    ],
)
def test_a_loss_without_a_graph_is_explained(run, lines, blamed):
    outcome = run(SGD, lines, "out.sum().backward()", raises=RuntimeError)
    assert outcome.only("missing-grad").location.source == blamed
    assert "does not require grad" in str(outcome.error)


def test_a_crash_that_the_program_handles_is_only_a_note(run):
    report = run(MODEL, "out = loss()\nout.backward()\ntry: out.backward()\nexcept RuntimeError: pass").report
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("freed-graph", "note")]


def test_a_rebinding_shows_what_changed(run):
    finding = run(RULES["rebound-leaf"].wrong, raises=AttributeError).only("rebound-leaf")
    values = {value.name: (value.before, value.value) for value in finding.values}
    assert values["requires_grad"] == ("True", "False") and values["id()"][0] != values["id()"][1]
    assert list(values) == ["id()", "_version", "is_leaf", "requires_grad"]


def test_the_help_fits_the_case(run):
    program = """
        import torch
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = [nn.Linear(2, 2)]
                self.shift = nn.Parameter(torch.zeros(2)).to(torch.float64)
                self.out = nn.Linear(2, 1)
            def forward(self, x):
                return self.out(self.layers[0](x) + self.shift.float())
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            net(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    found = {finding.rule: finding for finding in run(program).report.findings}
    assert "nn.ModuleList" in found["unoptimized-param"].help and "net.layers" in found["unoptimized-param"].help
    assert "`.to(…)` inside" in found["non-leaf-param"].help and found["non-leaf-param"].tensors == ("net.shift",)


CASES = sorted((Path(__file__).parent / "cases").glob("*.py.txt"))


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name.partition(".")[0])
def test_programs_with_known_answers(run, request, capsys, case):
    """The first line names the rule, or `nothing`. `# blame` marks the lines that may be the headline."""
    text = case.read_text(encoding="utf-8")
    if "# needs the CPU" in text:
        request.getfixturevalue("on_host")
    expected = re.match(r"# expect: (\S+)", text)[1]
    has_experiments = "# needs experiments" in text
    outcome = run(text, raises=() if expected == "nothing" else CRASHES, experiments=has_experiments)
    if has_experiments:
        printed = capsys.readouterr().out
        exec(text, {})
        assert capsys.readouterr().out == printed
    if expected == "nothing":
        assert outcome.report.backwards and not outcome.rules
    else:
        assert "# blame" in outcome.only(expected).location.source


def test_a_change_removes_adds_and_skips_lines_in_order():
    change = """
        - a = …
        + a = 2
          b = 1
        +     c = 3
        - a = 1
    """
    assert changed("a = 1\nb = 1\na = 1\nend", change) == "a = 2\nb = 1\n    c = 3\nend"


def test_a_change_that_names_a_missing_line_is_refused():
    with pytest.raises(ValueError, match="'a = 1'"):
        changed("a = 1\nb = 1", "  b = 1\n- a = 1")
