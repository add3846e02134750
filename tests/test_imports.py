"""The import rules of `docs/how-it-works.md`."""

import ast
import configparser
import graphlib
from pathlib import Path

import pytest

import gradwatch

ROOT = Path(gradwatch.__file__).parent
WAYS_IN = {"model", "dry", "report", "run", "rules", "blame", "fixes", "records", "api"}
MAY_IMPORT = {
    "model": set(),
    "dry": set(),
    "blame": {"model"},
    "observe": {"model", "blame", "records", "torch"},
    "ledger": {"model"},
    "rules": {"model", "ledger", "blame"},
    "fixes": {"model", "blame"},
    "report": {"model", "rules"},
    "records": {"model", "report"},
    "run": {"model", "dry", "blame", "observe", "ledger", "rules", "fixes", "report", "records"},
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
    used = {part(one) for module, path in MODULES.items() if part(module) == name for one in imports(path)}
    assert used & {*MAY_IMPORT, "torch"} <= MAY_IMPORT[name] | {name}


def test_there_is_no_cycle():
    graph = {module: set(imports(path)) & MODULES.keys() for module, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_numpy_is_installed_with_gradwatch():
    """PyTorch does not ask for it, and greets a program that lacks it with a warning."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).parents[1] / "setup.cfg")
    assert any(line.startswith("numpy") for line in parser["options"]["install_requires"].split())
