"""Each repair, on a real run: the patch goes through `git apply`, and the patched program is watched again."""

import ast
import io
import os
import subprocess
import textwrap
from dataclasses import replace

import programs
import pytest

from gradwatch.cli import main
from gradwatch.fixes import sources, suggest
from gradwatch.fixes.patch import Patch
from gradwatch.model import fixes
from gradwatch.model.report import Edit
from gradwatch.model.subjects import Site

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")

CRASHES = (RuntimeError, TypeError, AttributeError, ValueError)
BARE = """
import torch
x = torch.tensor([1.0, 2.0, 3.0])
"""
PAIR = BARE + "w, b = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)\n"
LOOP = """
for _ in range(6):
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()
"""
STALE = programs.SGD + "for _ in range(3):\n    loss().backward()\n    optimizer.step()\n"
SCALER = programs.SGD + "amp = torch.amp.GradScaler('cpu')\n"

# A line that ends in `#-` is only in the broken program, and one that ends in `#+` only in the patched one.
REPAIRS = {
    "clip moved to the end of the window": ("misplaced-clip", programs.SGD, """
        for i in range(12):
            loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)  #-
            if i % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)  #+
                optimizer.step()
                optimizer.zero_grad()
        """),
    "option renamed": ("ignored-option", programs.MODEL, """
        groups = [{"params": model.parameters(), "wd": 0.1}]  #-
        groups = [{"params": model.parameters(), "weight_decay": 0.1}]  #+
        optimizer = torch.optim.Adam(groups)
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        """),
    "rate set in the groups": ("ignored-option", programs.SGD, """
        for i in range(6):
            optimizer.lr = 0.1 / (i + 1)  #-
            for group in optimizer.param_groups:  #+
                group["lr"] = 0.1 / (i + 1)  #+
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        """),
    "train mode restored": ("wrong-mode", programs.SGD, """
        model.insert(1, nn.Dropout())
        for _ in range(6):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            model.eval()
            with torch.no_grad():
                error = loss()
            model.train()  #+
        """),
    "backward after the sum": ("unused-loss", programs.SGD, """
        for _ in range(8):
            optimizer.zero_grad()
            total = loss()
            total.backward()  #-
            total += model[0].weight.abs().sum()
            total.backward()  #+
            optimizer.step()
        """),
    "backward on the sum": ("unused-loss", programs.SGD, """
        for _ in range(8):
            optimizer.zero_grad()
            main = loss()
            total = main + model[0].weight.abs().sum()
            main.backward()  #-
            total.backward()  #+
            optimizer.step()
        """),
    "scheduler stepped once an epoch": ("wrong-schedule", programs.SGD, """
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        for epoch in range(4):
            for _ in range(8):
                optimizer.zero_grad()
                loss().backward()
                optimizer.step()
                schedule.step()  #-
            schedule.step()  #+
        """),
    "window closed on zero": ("misweighted-grad", programs.SGD, """
        for i in torch.utils.data.DataLoader(range(1, 33), None):
            loss().backward()
            if i % 4:  #-
            if i % 4 == 0:  #+
                optimizer.step()
                optimizer.zero_grad()
        """),
    "clear before the first of two passes": ("stale-grad", programs.SGD, """
        for _ in range(3):
            optimizer.zero_grad()  #+
            loss().backward()
            (2 * loss()).backward()
            optimizer.step()
        """),
    "clear after an accumulated step": ("stale-grad", programs.SGD, """
        for i in range(8):
            loss().backward()
            if i % 2:
                optimizer.step()
                optimizer.zero_grad()  #+
        """),
    "clear moved into the loop": ("stale-grad", programs.SGD, """
        optimizer.zero_grad()  #-
        for _ in range(3):
            optimizer.zero_grad()  #+
            loss().backward()
            optimizer.step()
        """),
    "clear by the method's own name": ("stale-grad", programs.SGD, """
        class Agent:
            def __init__(self, opt):
                self.opt = opt
            def learn(self):
                self.opt.zero_grad()  #+
                loss().backward()
                self.opt.step()
        agent = Agent(optimizer)
        del optimizer
        for _ in range(3):
            agent.learn()
        """),
    "clear where the optimizer has a name": ("stale-grad", programs.SGD, """
        def apply(opt):
            opt.step()
            opt.zero_grad()  #+
        for _ in range(3):
            loss().backward()
            apply(optimizer)
        """),
    "clear for two optimizers": ("stale-grad", programs.MODEL, """
        low = torch.optim.SGD(model[0].parameters(), lr=0.1)
        top = torch.optim.SGD(model[2].parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(low, 1)
        for _ in range(3):
            low.zero_grad()  #+
            top.zero_grad()  #+
            loss().backward()
            low.step()
            top.step()
            schedule.step()
        """),
    "clear in a closure": ("stale-grad", programs.MODEL, """
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        def closure():
            value = loss()
            optimizer.zero_grad()  #+
            value.backward()
            return value
        for _ in range(3):
            optimizer.step(closure)
        """),
    "clear widened": ("stale-grad", programs.SGD, """
        for _ in range(3):
            model[0].zero_grad()  #-
            optimizer.zero_grad()  #+
            loss().backward()
            optimizer.step()
        """),
    "clear for updates by hand": ("stale-grad", PAIR, """
        for _ in range(3):
            w.grad = None  #+
            b.grad = None  #+
            (w * x + b - 1).square().mean().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
                b -= 0.1 * b.grad
        """),
    "clear in a loop over a list": ("stale-grad", PAIR, """
        for _ in range(3):
            (w * x + b - 1).square().mean().backward()
            for p in [w, b]:
                p.data -= 0.1 * p.grad
                p.grad = None  #+
        """),
    "clear between reads": ("piled-up-grad", programs.MODEL, """
        for _ in range(3):
            model.zero_grad()  #+
            loss().backward()
            norms = [p.grad.norm().item() for p in model.parameters()]
        """),
    "clear after an attack": ("leaked-grad", programs.SGD, """
        for _ in range(4):
            optimizer.zero_grad()
            noisy = x.clone().requires_grad_()
            model(noisy).sum().backward()
            attacked = (noisy + 0.1 * noisy.grad.sign()).detach()
            optimizer.zero_grad()  #+
            model(attacked).square().mean().backward()
            optimizer.step()
        """),
    "clear moved from before the step": ("discarded-grad", programs.SGD, """
        for _ in range(6):
            optimizer.zero_grad()  #+
            loss().backward()
            optimizer.zero_grad()  #-
            optimizer.step()
        """),
    "clear moved out of the accumulation": ("discarded-grad", programs.SGD, """
        for _ in range(4):
            optimizer.zero_grad()  #+
            for _ in range(3):
                optimizer.zero_grad()  #-
                (loss() / 3).backward()
            optimizer.step()
        """),
    "step added": ("missing-step", programs.SGD, """
        for _ in range(6):
            optimizer.zero_grad()
            loss().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()  #+
        """),
    "step added before the scheduler's": ("missing-step", programs.SGD, """
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(6):
            loss().backward()
            optimizer.step()  #+
            schedule.step()
            optimizer.zero_grad()
        """),
    "second step removed": ("reused-grad", programs.SGD + LOOP + "    optimizer.step()  #-\n"),
    "updates in place, the unreached one too": ("rebound-leaf", PAIR, """
        for _ in range(3):
            (w * x + b - 1).square().mean().backward()
            with torch.no_grad():
                w = w - 0.1 * w.grad  # slope  #-
                w -= 0.1 * w.grad  # slope  #+
                # the bias is slower
                b = b - 0.01 * b.grad  #-
                b -= 0.01 * b.grad  #+
            w.grad.zero_()
            b.grad.zero_()
        """),
    "update in place, with the clear that it then needs": ("rebound-leaf", PAIR, """
        for _ in range(3):
            (w * x - 1).square().mean().backward()
            w = w - 0.1 * w.grad  #-
            with torch.no_grad():  #+
                w -= 0.1 * w.grad  #+
            w.grad = None  #+
        """),
    "updates in a comprehension": ("rebound-leaf", PAIR, """
        ps = [w, b]
        del w, b
        for _ in range(3):
            (ps[0] * x + ps[1] - 1).square().mean().backward()
            ps = [p - 0.1 * p.grad for p in ps]  #-
            ps = [(p - 0.1 * p.grad).detach().requires_grad_() for p in ps]  #+
        """),
    "updates without tracking": ("modified-in-place", PAIR, """
        (w * x + b).sum().backward()
        w -= 0.1 * w.grad  #-
        b -= 0.1 * b.grad  #-
        with torch.no_grad():  #+
            w -= 0.1 * w.grad  #+
            b -= 0.1 * b.grad  #+
        """),
    "factor inside the leaf": ("non-leaf-param", BARE, """
        é, w = "é", 0.1 * torch.ones(3, requires_grad=True)  #-
        é, w = "é", (0.1 * torch.ones(3)).requires_grad_()  #+
        optimizer = torch.optim.SGD([w], lr=0.1)
        loss = lambda: (w * x).sum()
        """, LOOP),
    "cast inside the parameter": ("non-leaf-param", programs.MODEL, """
        model.gain = nn.Parameter(torch.ones(1) + 1).to(torch.float64)  #-
        model.gain = nn.Parameter((torch.ones(1) + 1).to(torch.float64))  #+
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loss = lambda: (model(x) * model.gain).square().mean()
        """, LOOP),
    "clip moved": ("misplaced-clip", programs.SGD, """
        for _ in range(4):
            optimizer.zero_grad()
            nn.utils.clip_grad_norm_(  # tame it  #-
                model.parameters(), 0.1)  #-
            loss().backward()
            nn.utils.clip_grad_norm_(  # tame it  #+
                model.parameters(), 0.1)  #+
            optimizer.step()
        """),
    "clip moved, with the unscaling that it then needs": ("misplaced-clip", SCALER, """
        for _ in range(4):
            optimizer.zero_grad()
            amp.scale(loss()).backward()
            amp.unscale_(optimizer)  #+
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  #+
            amp.step(optimizer)
            amp.update()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  #-
        """),
    "unscaling added": ("scaled-grad", SCALER, """
        for _ in range(4):
            optimizer.zero_grad()
            amp.scale(loss()).backward()
            amp.unscale_(optimizer)  #+
            if x.numel():
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            amp.step(optimizer)
            amp.update()
        """),
    "step through the scaler": ("scaled-grad", SCALER, """
        for _ in range(2):
            optimizer.zero_grad()
            amp.scale(loss()).backward()
            optimizer.step()  #-
            amp.step(optimizer)  #+
            amp.update()  #+
        """),
    "module list, as the file imports it": ("unoptimized-param", """
        import torch as th
        class Net(th.nn.Module):
            def __init__(self):
                super().__init__()
                self.out = th.nn.Linear(2, 1)
                self.layers = []  #-
                self.layers = th.nn.ModuleList([])  #+
                self.layers.append(th.nn.Linear(2, 2))
        net = Net()
        optimizer = th.optim.SGD(net.parameters(), lr=0.1)
        loss = lambda: net.out(net.layers[0](th.ones(2))).square().sum()
        """, LOOP),
    "optimizer and scheduler after the new head": ("orphaned-param", programs.MODEL, """
        model[2] = nn.Linear(8, 1)  #+
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model[2] = nn.Linear(8, 1)  #-
        """, LOOP),
    "pair of hidden states detached": ("freed-graph", programs.MODEL, """
        lstm, state = nn.LSTM(4, 3), None
        optimizer = torch.optim.SGD(lstm.parameters(), lr=0.1)
        for _ in range(3):
            out, state = lstm(x, state)
            optimizer.zero_grad()
            out.sum().backward()
            optimizer.step()
            state = tuple(part.detach() for part in state)  #+
        """),
    "hidden states that a module keeps": ("freed-graph", programs.MODEL, """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.lstm, self.state = nn.LSTM(4, 3), None
            def forward(self, x):
                out, self.state = self.lstm(x, self.state)
                self.state = tuple(part.detach() for part in self.state)  #+
                return out
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        loss = lambda: net(x).sum()
        """, LOOP),
    "projection in place of a new parameter": ("rebound-leaf orphaned-param", programs.SGD + LOOP + """\
    model[2].weight = nn.Parameter(model[2].weight.clamp(-0.1, 0.1))  #-
    with torch.no_grad():  #+
        model[2].weight.clamp_(-0.1, 0.1)  #+
"""),
    "step added after its own backward pass": ("missing-step", programs.MODEL, """
        low = torch.optim.SGD(model[0].parameters(), lr=0.1)
        top = torch.optim.SGD(model[2].parameters(), lr=0.1)
        for _ in range(6):
            top.zero_grad()
            model[2](model[0](x).detach()).square().mean().backward()
            top.step()  #+
            low.zero_grad()
            loss().backward()
            low.step()
        """),
    "hidden state detached between sequences only": ("freed-graph", programs.MODEL, """
        cell, h = nn.GRUCell(4, 3), torch.zeros(3)
        optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
        for _ in range(3):
            for row in x:
                h = cell(row, h)
            optimizer.zero_grad()
            h.sum().backward()
            optimizer.step()
            h = h.detach()  #+
        """),
    "loss detached for a meter that also takes numbers": ("retained-graph", programs.SGD, """
        class Meter:
            total = 0
            def add(self, value):
                self.total = self.total + value
        losses, sizes = Meter(), Meter()
        for _ in range(200):
            optimizer.zero_grad()
            error = loss()
            error.backward()
            optimizer.step()
            sizes.add(len(x))
            losses.add(error)  #-
            losses.add(error.detach())  #+
        """),
    "true freeze": ("false-freeze", programs.SGD, """
        model[0].requires_grad = False  #-
        model[0].requires_grad_(False)  #+
        """, LOOP),
    "penalty kept as a tensor": ("constant-term", programs.SGD, """
        for _ in range(12):
            optimizer.zero_grad()
            penalty = model[0].weight.abs().sum().item()  #-
            penalty = model[0].weight.abs().sum()  #+
            (loss() + 0.1 * penalty).backward()
            optimizer.step()
        """),
}  # fmt: skip

UNSURE = {
    **{f"softmax by a layer before {loss}": ("wrong-activation", programs.MODEL, f"""
        model = nn.Linear(4, 3)
        layers = nn.ModuleDict({{"softmax": nn.Softmax(1)}})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def loss():
            chances = layers.softmax(model(x))
            return nn.functional.{loss}(chances, torch.arange(len(x)) % 3)
        """, LOOP) for loss in ("cross_entropy", "nll_loss")},
    **{f"lr changes before the new head, {form}": ("orphaned-param", programs.MODEL, f"""
        lr = 0.1
        optimizer = torch.optim.SGD({arguments})
        lr = 5.0
        model[2] = nn.Linear(8, 1)
        """, LOOP) for form, arguments in [
            ("by position", "model.parameters(), lr"), ("in a group", "[{'params': model.parameters(), 'lr': lr}]")]},
    **{f"a function joins a list by {addition}": ("unoptimized-param", programs.MODEL, f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(4, 1)
                self.layers = [nn.Linear(4, 4)]
                self.layers{addition}
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                return self.head(x)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """, LOOP) for addition in (" += [torch.relu]", ".extend([torch.relu])")},
    "shared line": ("stale-grad", programs.SGD + "for _ in range(3): loss().backward(); optimizer.step()\n"),
    "network left out": ("unoptimized-param", programs.SGD.replace("model.param", "model[2].param") + LOOP),
    "untracked backbone": ("missing-grad", programs.SGD, """
        def loss():
            with torch.no_grad():
                features = model[0](x)
            return model[2](features).square().mean()
        """, LOOP * 3),
    "list that also holds a function": ("unoptimized-param", programs.SGD, """
        model.extra = [nn.Linear(1, 1), torch.tanh]
        loss = lambda: model.extra[0](model(x)).square().mean()
        """, LOOP),
}  # fmt: skip


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "train.py"


def version(parts, without):
    lines = "".join(map(textwrap.dedent, parts)).splitlines()
    kept = (line for line in lines if not line.endswith(without))
    return "".join(line.removesuffix("  #+").removesuffix("  #-") + "\n" for line in kept)


def diff_of(report, capfdbinary):
    report.save("report.json")
    capfdbinary.readouterr()
    assert main(["show", "--diff", "report.json"]) == 0
    return capfdbinary.readouterr()


def repair(script, capfdbinary):
    outcome = programs.run(script, raises=CRASHES)
    subprocess.run(["git", "apply"], input=diff_of(outcome.report, capfdbinary).out, check=True)
    return outcome


@pytest.mark.parametrize("name", REPAIRS)
def test_repair(name, script, capfdbinary):
    rule, *parts = REPAIRS[name]
    script.write_text(version(parts, without="#+"), encoding="utf-8")
    assert repair(script, capfdbinary).rules in [[name] for name in rule.split()]
    assert script.read_text(encoding="utf-8") == version(parts, without="#-")
    assert programs.run(script).rules == []


@pytest.mark.parametrize("name", UNSURE)
def test_no_patch_where_the_intent_is_unclear(name, script, capfdbinary):
    rule, *parts = UNSURE[name]
    script.write_text(version(parts, without="#+"))
    outcome = programs.run(script)
    assert outcome.only(rule).edits == ()
    assert diff_of(outcome.report, capfdbinary) == (b"", b"")


@pytest.mark.parametrize(
    ("head", "encoding", "newline", "indent", "ending"),
    [
        ("", "utf-8", "\r\n", "    ", "\r\n"),
        ("", "utf-8", "\r\n", "  ", ""),
        ("", "utf-8-sig", "\n", "\t", ""),
        ("# coding: latin-1\n", "latin-1", "\n", "    ", "\n"),
        ("# a form feed \f and a separator \u2028 end no line\n", "utf-8", "\n", "    ", "\n"),
    ],
)
def test_layout_is_kept(head, encoding, newline, indent, ending, script, capfdbinary):
    def encoded(last_lines):
        text = f"{head}{BARE}é = torch.ones(3, requires_grad=True)\nfor _ in range(3):\n>(é * x).sum().backward()\n"
        return ((text + last_lines).replace("\n", newline).replace(">", indent) + ending).encode(encoding)

    script.write_bytes(encoded(">é = é - 0.1 * é.grad  # déjà vu"))
    repair(script, capfdbinary)
    assert script.read_bytes() == encoded(">with torch.no_grad():\n>>é -= 0.1 * é.grad  # déjà vu\n>é.grad = None")


@pytest.mark.parametrize("name", ["my train.py", 'é"\\\t.py'])
def test_paths_are_relative_to_a_folder_inside_a_repository(name, script, capfdbinary, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    script = script.parent / "project" / "src" / name
    script.parent.mkdir(parents=True)
    monkeypatch.chdir("project")
    script.write_text(STALE)
    repair(script, capfdbinary)
    assert "optimizer.zero_grad()" in script.read_text()


def test_file_outside_the_folder_is_left_out(script, capfdbinary, monkeypatch):
    script.write_text(STALE)
    os.mkdir("other")
    monkeypatch.chdir("other")
    out, err = diff_of(programs.run(script).report, capfdbinary)
    assert out == b"" and b"outside the current folder" in err


def test_file_changed_after_the_run(script, capfdbinary):
    script.write_text(STALE)
    report = programs.run(script).report
    script.write_text(STALE + "# later\n")
    out, err = diff_of(report, capfdbinary)
    assert out == b"" and b"has changed since the run" in err


@pytest.mark.parametrize("is_early", [True, False])
def test_file_changed_during_the_run(is_early, script):
    change = (
        "import pathlib, time\ntime.sleep(0.05)\nme = pathlib.Path(__file__)\nme.write_text(me.read_text() + '#')\n"
    )
    script.write_text(change + STALE if is_early else STALE + change)
    assert programs.run(script).only("stale-grad").edits == ()


def test_installed_package_and_cell_get_no_patch(script):
    script.write_text(STALE)
    finding = programs.run(script).only("stale-grad")
    installed = script.parent / "site-packages" / "train.py"
    installed.parent.mkdir()
    installed.write_text(STALE)
    os.utime(installed, (0, 0))

    def suggested(file):
        backward, update = (Site(str(file), related.location.line) for related in finding.events)
        return suggest(fixes.AddClear(backward, update, update), finding.tensors)

    assert suggested(script) == finding.edits != ()
    assert suggested(installed) == suggested("<ipython-input-1-abc>") == ()


def test_every_type_of_fix_has_its_own_function():
    kinds = {kind for kind in vars(fixes).values() if isinstance(kind, type) and issubclass(kind, fixes.Fix)}
    assert kinds - {fixes.Fix} == set(sources.repair.registry) - {object}


def test_our_own_failure_costs_only_the_patch(monkeypatch):
    with pytest.raises(TypeError):
        suggest(fixes.Fix(None), ())
    monkeypatch.delenv("GRADWATCH_TESTING")
    assert suggest(fixes.Fix(None), ()) == ()


def test_edits_of_several_findings(script):
    script.write_text(STALE)
    first = programs.run(script).only("stale-grad")
    (edit,) = first.edits
    line = STALE.splitlines(keepends=True)[edit.line - 1]
    apart = Edit(edit.file, edit.sha256, 1, (), ("import os\n",))
    clashing = replace(first, edits=(apart, Edit(edit.file, edit.sha256, edit.line, (line,), ("    pass\n",))))
    broken = replace(first, edits=(replace(apart, added=("if\n",)),))
    patch = Patch([first, first, clashing, broken])
    assert [finding for finding, _ in patch.skipped] == [clashing, broken]
    (data,) = patch.new.values()
    assert data.count(b"zero_grad") == 1 and b"import os" not in data
    (data,) = Patch([first, replace(first, edits=(apart,))]).new.values()
    assert isinstance(ast.parse(data).body[0], ast.Import) and data.count(b"zero_grad") == 1


def test_views_show_the_edit_under_help(script):
    script.write_text(STALE)
    report, console = programs.run(script).report, io.StringIO()
    report.print(file=console)
    text, page = console.getvalue(), report._repr_html_()
    assert text.index("+ │ optimizer.zero_grad()") > text.index("between `step()`")
    assert page.index("+     optimizer.zero_grad()") > page.index("help")


def test_the_console_shows_the_line_that_follows_the_edit(script):
    script.write_text(STALE)
    programs.run(script).report.print(file=(console := io.StringIO()))
    lines = [line.strip() for line in console.getvalue().splitlines()]
    number = STALE.splitlines().index("    loss().backward()") + 1
    assert lines[lines.index("+ │ optimizer.zero_grad()") + 1] == f"{number} │ loss().backward()"
