import io
import re
from dataclasses import replace
from pathlib import Path

import pytest
import samples

import gradwatch
from gradwatch.model.report import Parameter
from gradwatch.report import heat_map


def trained(name, norms=(1.0, 0.5, 0.25), shape=(4, 4)):
    history = tuple((step, norm, 0.001) for step, norm in enumerate(norms, 1))
    return Parameter(
        name, shape, "trained", "optimizer", 0.1, norms[-1], 0.001, history, steps=tuple(range(1, len(norms) + 1))
    )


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


def test_nan_is_marked_and_tensors_that_share_a_row_are_counted():
    row = replace(trained("w", (1.0, 1.0, None)), status="nonfinite", count=5)
    assert tree([row]).splitlines()[3].split() == ["w", "nonfinite", "5", "NaN", "NaN", "▅▅!"]


def test_the_heat_map_groups_very_many_modules_and_bounds_their_samples():
    [model] = heat_map.of_parameters([trained(f"model.{n}.weight", [1.0] * 200) for n in range(100)])
    assert [row["label"] for row in model["children"]] == ["0 to 31", "32 to 63", "64 to 95", "96 to 99"]
    assert [row["name"] for row in model["children"][-1]["children"]] == [f"model.{n}.weight" for n in range(96, 100)]
    assert (len(model["samples"]), model["samples"][-1]) == (100, [200, 200, "", 10.0, 0.001])


def test_a_sample_of_part_of_a_module_says_so():
    [model] = heat_map.of_parameters([trained("model.a", (3.0, 1.0)), trained("model.b", (4.0,))])
    assert [sample[2:4] for sample in model["samples"]] == [["", 5.0], ["only 1 of its 2 tensors", 1.0]]
