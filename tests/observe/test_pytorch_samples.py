"""A thorough watch changes no bit, error or random number in PyTorch's own test samples.

One seeded sample of each operator, module and optimizer is trained. `GRADWATCH_SAMPLES=20` draws twenty of each, and
`GRADWATCH_SAMPLES=all` takes them all.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("expecttest")  # `torch.testing._internal` imports these two
pytest.importorskip("numpy")

PROGRAM = Path(__file__).with_name("pytorch_samples.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("samples") / "results.json"
    command = [sys.executable, PROGRAM, os.environ.get("GRADWATCH_SAMPLES", "1"), out]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-4000:]
    return json.loads(out.read_text())


@pytest.mark.parametrize(("kind", "fewest"), [("operator", 500), ("module", 100), ("optimizer", 14)])
def test_a_watch_changes_nothing(results, kind, fewest):
    assert results[kind]["differences"] == []
    tally = results[kind]["tally"]
    assert tally["trained"] >= fewest
    assert tally.get("not reproducible", 0) <= tally["trained"] / 100
