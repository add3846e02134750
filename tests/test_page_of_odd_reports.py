"""The curves and the heat map, on reports that are large, hostile or extreme."""

from dataclasses import replace

import samples
from pages import figures, labels, line_of, overflows, reading
from samples import HOSTILE

from gradwatch.model.report import Bucket, Experiment, History, Location, Parameter
from gradwatch.report.page import page


def parameter(name, norm=1.0, status="trained"):
    return Parameter(name, (), status, grad_norm=norm, history=((1, norm, 0.1),), steps=(1,))


def test_users_text_stays_text(see):
    curves = tuple(samples.series([1.0, 2.0], Location(HOSTILE, line), HOSTILE) for line in (1, 2))
    experiments = [Experiment(HOSTILE, "failed", f"`{HOSTILE}`", Location(HOSTILE, 1))]
    changes = {"parameters": [parameter(HOSTILE)], "history": History(curves), "experiments": experiments}
    report = replace(samples.hostile_report(), **changes)
    tab = see(page(replace(report, findings=[replace(report.findings[0], rule="flat-loss")])))
    tab.get_by_text("Show on the curves").click()
    for part in ("#modules", ".key", "#model", "#experiments", "#story"):
        assert HOSTILE in tab.text_content(part), part
    assert (tab.locator("script").count(), tab.locator("img").count(), overflows(tab)) == (2, 0, False)


def test_one_bad_step_in_a_million_shows_and_can_be_zoomed_to(see):
    buckets = [Bucket(at + 1, at + 4000, 4000, 0.9, 1.0, 1.1) for at in range(0, 1_000_000, 4000)]
    buckets[100], buckets[200] = buckets[100]._replace(high=500.0), buckets[200]._replace(nonfinite=1)
    curve = replace(samples.series([1.0]), buckets=tuple(buckets))
    tab = see(page(samples.report(history=History((curve,)))))
    assert [round(x) for x, y in line_of(tab, "loss", "range") if y < 50] == [40]
    assert tab.locator("#chart-loss .nonfinite").bounding_box()["width"] >= 3 and not overflows(tab)
    tab.fill("#from", "400001")
    tab.fill("#to", "408000")
    tab.keyboard.press("Enter")
    tab.locator("#chart-loss").press("Home")
    assert "mean 1, from 0.9 to 500 in steps 400,001 to 404,000" in reading(tab, "loss")


def test_curves_of_any_values_stay_in_their_charts(visit):
    for values in ([0.0, 1e-9, 5.0], [-1e308, 1e308], [None, None], [3.0], [5e-324, 1e308, None, 0.0], [-2.0, -2.0]):
        tab = visit(page(samples.report(history=History((samples.series(values),)))))
        points = line_of(tab, "loss") if any(values) else []
        assert len(points) == len(values) - values.count(None) and all(0 <= y <= 100 for _, y in points)
        assert tab.locator("#chart-loss .nonfinite").count() == (None in values)


def test_a_large_model_opens_at_its_odd_block_and_stays_small(see):
    prefix, parts = "model.base_model.model.language_model.layers", [f"mlp.experts.{n}.weight" for n in range(20)]
    rows = [parameter(f"{prefix}.{n}.{part}", 1e-9 if n == 40 else 1.0) for n in range(200) for part in parts]
    tab = see(page(samples.report(parameters=rows)))
    assert tab.locator(".module.odd .name").last.inner_text() == "40.mlp.experts (odd)" and len(labels(tab)) < 50
    assert tab.locator("#module-0 .name").bounding_box()["height"] < 70 and not overflows(tab)
    tab.fill("#search", "weight")
    assert len(labels(tab)) == 200 and tab.inner_text("#more") == "The first 200 of 4,000 matches are shown."
    tab.fill("#search", "layers.199.mlp.experts.19")
    assert figures(tab.locator(".module")) == ["trained", "1", "1", "", "1"]
