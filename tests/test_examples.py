import re
import subprocess
import sys
from pathlib import Path

import programs
import pytest
import samples

import gradwatch

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        ("no_zero_grad", ["stale-grad"]),
        ("rebound_leaf", ["rebound-leaf"]),
        ("replaced_head", ["orphaned-param"]),
    ],
)
def test_the_classic_mistakes(name, rules):
    assert programs.run(EXAMPLES / f"{name}.py", raises=AttributeError).rules == rules


@pytest.mark.parametrize(
    ("name", "printed"), [("with_block", "0 findings in 4 updates\n"), ("decorator", "stopped by stale-grad\n")]
)
def test_the_ways_in(name, printed):
    assert subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True).stdout == printed


def test_a_simple_finding_fits_one_screen():
    printed = samples.python(ROOT, "-m", "gradwatch", "run", "examples/no_zero_grad.py")
    lines = (printed.stdout + printed.stderr).splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and str(ROOT) not in printed.stderr
    assert printed.stderr.count("optimizer.step()") == 1 and "_version" not in printed.stderr


@pytest.mark.slow
def test_the_lora_example_prints_the_tree_of_the_manual():
    pytest.importorskip("peft")
    printed = samples.python(ROOT, EXAMPLES / "lora.py", check=True).stdout
    assert "\nzero: `model." in printed and "as expected, 12 tensors changed and 76 stayed the same" in printed

    def without_figures(text):
        return re.sub(r"\d\.\d+(e[-+]\d+)?|[▁-█]", "", text)

    assert without_figures(printed.partition("stayed the same\n")[2].partition("\ngradwatch: ")[0]) in without_figures(
        (ROOT / "docs" / "what-trained.md").read_text("utf-8")
    )


@pytest.mark.slow
def test_fine_tuning_distilgpt2(tmp_path):
    pytest.importorskip("transformers")
    script, broken = EXAMPLES / "finetune_distilgpt2.py", tmp_path / "broken.py"
    broken.write_text(script.read_text().replace("    optimizer.zero_grad()\n", ""))
    watched = ["-m", "gradwatch", "run", "--json", tmp_path / "out.json"]

    def losses(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout

    assert losses(script) == losses(*watched, script)
    clean = gradwatch.load(tmp_path / "out.json")
    assert (clean.findings, clean.updates, clean.tensor_count) == ([], 4, 76)
    losses(*watched, broken)
    assert [(f.rule, f.location.source) for f in gradwatch.load(tmp_path / "out.json").findings] == [
        ("stale-grad", "loss.backward()")
    ]
