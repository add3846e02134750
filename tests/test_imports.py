"""The import rules of `docs/contributing.md`."""

import ast
import configparser
import graphlib
from pathlib import Path

import pytest

import gradwatch

ROOT = Path(gradwatch.__file__).parent
WAYS_IN = {"model", "dry", "report", "run", "rules", "blame", "fixes", "records", "experiments", "api"}
MAY_IMPORT = {
    "model": set(),
    "dry": set(),
    "blame": {"model"},
    "observe": {"model", "blame", "torch"},
    "ledger": {"model"},
    "rules": {"model", "ledger", "blame"},
    "fixes": {"model", "blame"},
    "report": {"model", "rules"},
    "records": {"model", "blame", "report", "observe", "torch"},
    "experiments": {"model", "ledger", "rules", "observe", "torch"},
    "run": {"model", "dry", "blame", "observe", "ledger", "rules", "fixes", "report", "records", "experiments"},
    **dict.fromkeys(["api", "cli", "pytest_plugin", "ipython", "__init__"], WAYS_IN | {"ipython", "__init__"}),
    "__main__": {"cli"},
}
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(path):
    """Wherever in the file they stand."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield whole if (whole := f"{node.module}.{alias.name}") in MODULES else node.module


def part(module):
    top, *rest = module.split(".")
    return top if top != "gradwatch" else rest[0] if rest else "__init__"


@pytest.mark.parametrize("name", sorted(set(map(part, MODULES))))
def test_imports_run_one_way(name):
    used = {part(imported) for module, path in MODULES.items() if part(module) == name for imported in imports(path)}
    assert used & {*MAY_IMPORT, "torch"} <= MAY_IMPORT[name] | {name}


@pytest.mark.parametrize("name", ["records", "experiments"])
def test_only_the_observing_half_knows_torch(name):
    others = [path for module, path in MODULES.items() if part(module) == name and ".observe" not in module]
    assert others and not {"observe", "torch"} & {part(imported) for path in others for imported in imports(path)}


def test_there_is_no_cycle():
    """The observer's parts name its class in their annotations, and import it for the type checker alone."""
    graph = {module: set(imports(path)) & MODULES.keys() for module, path in MODULES.items()}
    for module in (module for module in graph if module.startswith("gradwatch.observe.")):
        if "if TYPE_CHECKING:\n    from gradwatch.observe.observer import Observer" in MODULES[module].read_text(
            "utf-8"
        ):
            graph[module].remove("gradwatch.observe.observer")
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_numpy_is_installed_with_gradwatch():
    """PyTorch does not ask for it, and greets a program that lacks it with a warning."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).parents[1] / "setup.cfg")
    assert any(line.startswith("numpy") for line in parser["options"]["install_requires"].split())


def test_only_one_module_brings_values_to_the_host():
    """`tolist` is left out, since NumPy's arrays have it too. The simulated device counts every wait."""
    readers = {
        module
        for module, path in MODULES.items()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in ("item", "cpu", "numpy") and ".observe" in module
    }
    assert readers == {"gradwatch.observe.reading"}
