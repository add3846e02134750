"""The extension, in a real kernel."""

import html
import re
from pathlib import Path

import pytest

pytest.importorskip("ipykernel")
nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

LEAF = "w = torch.tensor(1.0, requires_grad=True)"
BACKWARD = "loss = 2 - w\nloss.backward()\nprint(w.grad.item())"
PATCHED = '(torch.autograd._engine_run_backward, torch.optim.Optimizer.zero_grad, vars(torch.Tensor).get("grad"))'
MODEL = "model = torch.nn.Linear(2, 1)"
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
TRAIN = """\
for _ in range(6):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()"""
STALE = TRAIN.replace("optimizer.zero_grad()", "pass")


class Cell:
    def __init__(self, node):
        self.number, self.outputs = node.execution_count, node.outputs
        self.stdout, self.stderr = (
            "".join(o.text for o in node.outputs if o.get("name") == name) for name in ("stdout", "stderr")
        )
        self.errors = [output.ename for output in node.outputs if output.output_type == "error"]
        markup = "".join(output.get("data", {}).get("text/html", "") for output in node.outputs)
        self.shown = html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", "", markup))
        self.rules = re.findall(r"(?:error|warning)\[([a-z-]+)\]", self.shown)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    notebook = nbformat.v4.new_notebook()
    folder = {"metadata": {"path": str(tmp_path_factory.mktemp("notebook"))}}
    client = nbclient.NotebookClient(notebook, allow_errors=True, timeout=180, resources=folder)

    def run(source):
        notebook.cells.append(nbformat.v4.new_code_cell(source))
        return Cell(client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1))

    with client.setup_kernel():
        run(f"import torch\noriginals = {PATCHED}")
        yield run


@pytest.fixture
def run(kernel):
    assert kernel("%load_ext gradwatch").outputs == []
    yield kernel
    assert kernel("%unload_ext gradwatch").outputs == []


def test_running_a_backward_cell_again(run):
    run(LEAF)
    cells = [run(BACKWARD) for _ in range(4)]
    assert [cell.stdout for cell in cells] == ["-1.0\n", "-2.0\n", "-3.0\n", "-4.0\n"]
    assert [cell.rules for cell in cells] == [[], ["piled-up-grad"], [], []]
    assert f"cell {cells[1].number}, line 2" in cells[1].shown
    assert "loss.backward()" in cells[1].shown
    assert cells[3].stderr.count("piled-up-grad") == 1
    assert run("1 + 1").stderr == ""


def test_a_new_model_under_the_old_optimizer(run):
    assert [run(source).outputs for source in (MODEL, OPTIMIZER, TRAIN, MODEL)] == [[]] * 4
    assert run(TRAIN).rules == ["orphaned-param"]


def test_running_all_the_cells_again_is_no_fault(run):
    for _ in range(3):
        cells = [run(source) for source in (LEAF, BACKWARD, MODEL, OPTIMIZER, TRAIN)]
        assert [(cell.shown, cell.stderr) for cell in cells] == [("", "")] * 5
    assert "no findings" in run("%gradwatch").shown


def test_a_crash_is_explained_under_its_cell(run):
    run(f"{LEAF}\nloss = w.exp()\nloss.backward()")
    cell = run("loss.backward()")
    assert (cell.errors, cell.rules) == (["RuntimeError"], ["freed-graph"])


def test_the_cell_magic_reports_once_on_its_own_cell(run):
    run(f"{MODEL}\n{OPTIMIZER}")
    cell = run(f"%%gradwatch\n{STALE}\n6 * 7")
    assert (cell.rules, cell.stderr) == (["stale-grad"], "")
    assert f"cell {cell.number}, line 4" in cell.shown
    assert cell.outputs[-1].data["text/plain"] == "42"


def test_the_cell_magic_alone(run):
    run(f"%gradwatch off\n{MODEL}\n{OPTIMIZER}")
    assert run(STALE).outputs == []
    assert "1 finding ignored" in run(f"%%gradwatch stale-grad\n{STALE}").shown
    assert "did you mean 'stale-grad'" in run("%%gradwatch stale\npass").stderr
    failed = run(f"%%gradwatch\n{STALE}\n1 / 0")
    assert (failed.errors, failed.rules) == (["ZeroDivisionError"], ["stale-grad"])


def test_unloading_removes_everything(kernel):
    for source in ("%load_ext gradwatch", MODEL, OPTIMIZER, TRAIN, "%unload_ext gradwatch"):
        kernel(source)
    assert kernel(STALE).outputs == []
    assert "not found" in kernel("%%gradwatch\npass").stderr
    check = f"print([now is then for now, then in zip({PATCHED}, originals)])"
    assert kernel(check).stdout == "[True, True, True]\n"
    kernel("%load_ext gradwatch")
    assert kernel(check).stdout == "[False, False, False]\n"
    kernel("%unload_ext gradwatch")


def test_a_watch_prints_to_stderr_and_its_report_displays_itself(kernel):
    cell = kernel(f"import gradwatch\n{MODEL}\n{OPTIMIZER}\nwith gradwatch.watch() as watch:\n    exec({STALE!r})")
    assert "help:" in cell.stderr
    assert cell.shown == ""
    assert kernel("watch.report").rules == ["stale-grad"]


def test_the_tutorial_shows_what_it_says(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples" / "tutorial.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=180, resources={"metadata": {"path": str(tmp_path)}}).execute()
    found = {node.id: Cell(node).rules for node in notebook.cells if node.cell_type == "code"}
    assert {name: rules for name, rules in found.items() if rules} == {
        "backward-again": ["piled-up-grad"],
        "new-model": ["orphaned-param"],
        "one-cell": ["stale-grad"],
    }


def test_why_speaks_of_the_latest_pass(run):
    run("net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))\nnet[1].bias.requires_grad_(False)")
    one_pass = "hidden = net[0](torch.ones(2)).detach()\nnet[1](hidden).sum().backward()\n"
    run("net(torch.ones(2)).sum().backward()\nnet.zero_grad()")
    assert run("%gradwatch why net[0].weight").shown.startswith("reached: net[0].weight")
    run(one_pass)
    assert "perhaps where detach cuts the graph (inferred)" in run("%gradwatch why net[0].weight").shown
    run("sgd = torch.optim.SGD(net.parameters(), lr=0.1)")
    cell = run("for _ in range(3):\n" + "".join(f"  {line}\n" for line in [*one_pass.splitlines(), "sgd.step()"]))
    answer = run("%gradwatch why net[0].weight  # the body").shown
    assert answer.startswith("cut:") and f"cell {cell.number}, line 2" in answer
    assert run("%gradwatch why net[1].bias").shown.startswith("frozen:")
    assert "needs a tensor" in run("%gradwatch why").stderr and "not Sequential" in run("%gradwatch why net").stderr
