import io
import re
from pathlib import Path

import pytest
import samples

import gradwatch
from gradwatch.model.report import Parameter
from gradwatch.report import heat_map


def trained(name, norms=(1.0, 0.5, 0.25), shape=(4, 4)):
    history = tuple((step, norm, 0.001) for step, norm in enumerate(norms, 1))
    return Parameter(name, shape, "trained", "optimizer", 0.1, norms[-1], 0.001, history)


def lora_model():
    """32 layers. One adapter of layer 5 gets no gradient, and layer 20 gets a tiny one."""
    rows = [Parameter("model.base_model.model.model.embed_tokens.weight", (9, 4), "frozen")]
    for layer in range(32):
        prefix = f"model.base_model.model.model.layers.{layer}"
        for part in ("self_attn.q_proj", "self_attn.v_proj"):
            rows.append(Parameter(f"{prefix}.{part}.base_layer.weight", (4, 4), "frozen"))
            for name in (f"{prefix}.{part}.lora_{factor}.default.weight" for factor in "AB"):
                row = trained(name, (1e-7, 1e-8, 1e-9)) if layer == 20 else trained(name)
                rows.append(Parameter(name, (4, 4), "no-gradient") if (layer, part[-6]) == (5, "v") else row)
        parts = ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm")
        rows += [Parameter(f"{prefix}.{part}.weight", (4, 4), "frozen") for part in parts]
    return rows


def tree(rows, stream=None):
    stream = stream or io.StringIO()
    samples.report(findings=[], parameters=rows).print(parameters=True, file=stream)
    stream.seek(0)
    return stream.read()


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)


def test_a_deep_model_is_folded_and_its_odd_blocks_stand_out():
    text = tree(lora_model())
    assert len(text.splitlines()) < 50 and max(map(len, text.splitlines())) <= 80
    assert re.findall(r"^ +(\d\S*(?: \(\w+\)))", text, re.MULTILINE) == ["0-4,6-19,21-31 (x30)", "5 (odd)", "20 (odd)"]
    assert text.count("no-gradient") == 2


def test_a_bare_tensor_is_one_line_whose_sparkline_follows_its_norm():
    [line] = tree([trained("w")]).partition("\n\n")[0].splitlines()[3:]
    assert line.split() == ["w", "trained", "1", "2.5e-01", "1.0e-03", "█▅▁"]


def test_a_stream_without_unicode_gets_plain_bars():
    assert "#=_\n" in tree([trained("w")], io.TextIOWrapper(io.BytesIO(), "ascii"))


def test_odd_names_and_figures_stay_text():
    rows = [trained(name, (1e308, 0.0, 5e-324)) for name in (samples.HOSTILE, "", "a" + ".b" * 5000, "x", "x", "x.y")]
    assert "[red]" in tree([*rows, Parameter("x", (), "frozen"), Parameter("\x1b[2J", (), "frozen")])


def test_a_report_of_the_release_has_no_parameters():
    report, text = gradwatch.load(Path(__file__).parent.parent / "report-v1.json"), io.StringIO()
    report.print(parameters=True, file=text)
    assert report.findings and "lists no parameters" in text.getvalue() and "optimized" not in text.getvalue()


def test_the_heat_map_is_bounded():
    steps, rows = heat_map.grid([trained(f"model.{n}.weight", [1.0] * 100) for n in range(1000)])
    assert (len(steps), steps[-1], len(rows), rows[0].module) == (48, 100, 77, "model.0 to model.12")
