"""`gradwatch compare --html`, in a headless browser."""

from dataclasses import replace

import pytest
from pages import figures, line_of, middle, module, overflows, reading
from recorded import MLP, at, edited, steps
from samples import HOSTILE

from gradwatch import cli
from gradwatch.records.page import page
from gradwatch.records.result import Setting, SourceLine

SCALED = {"    loss(x, y).backward()": "    (loss(x, y) * (1 if step < 5 else 3)).backward()"}


def test_the_page_has_both_losses_the_differences_and_the_lines(see, record, tmp_path):
    words = [record(edited(MLP)), record(edited(MLP, SCALED)), "--html", "out.html"]
    assert cli.main(["compare", *words]) == 3
    tab = see((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert tab.inner_text("#difference h2") == "the runs part at step 5, in the loss"
    assert tab.locator("#sources pre").all_inner_texts() == [line.strip() for line in SCALED.copy().popitem()]
    assert tab.locator("#chart-loss .line").count() == 2 and not overflows(tab)
    assert [y == 100 for _, y in line_of(tab, "difference")] == [True] * 4 + [False] * 8
    first_bar = module(tab, "4").locator(".measured").first
    assert middle(first_bar) == pytest.approx(middle(tab.locator(".pin")), abs=1)
    first_bar.click()
    assert tab.inner_text("#reading") == f"model.4, step 5: difference {figures(module(tab, '4'))[0]}"
    a, b = (float(line.split()[1]) for line in reading(tab, "loss").splitlines()[1:])
    assert b == pytest.approx(3 * a, rel=1e-4)


def test_runs_that_are_the_same_mark_nothing(visit, compared):
    tab = visit(page(compared(edited(MLP), edited(MLP))))
    assert tab.inner_text("#difference h2") == "the runs are the same in steps 1 to 12"
    assert tab.locator(".pin, .measured, .module.odd").count() == 0 and tab.locator("#module-0 .zero").count() == 12


def test_a_long_run_that_turns_nan_keeps_the_step_where_it_parts(visit, compared):
    tab = visit(page(compared(edited(MLP, steps(120)), edited(MLP, steps(120), at(52, "model[0].bias.data /= 0")))))
    for band in ("#chart-loss .nonfinite", "#chart-difference .nonfinite", "#module-0 .nonfinite"):
        assert tab.locator(band).first.get_attribute("data-step") == "52"
    assert "gradient NaN or infinite, first in step 52" in reading(tab, "difference")
    assert figures(tab.locator("#module-0")) == ["NaN", "NaN"] and tab.locator("#module-0 .sample").count() <= 102


def test_users_text_stays_text(visit, compared):
    result = compared(edited(MLP), edited(MLP, SCALED))
    lines, settings = (SourceLine(HOSTILE, 1, HOSTILE), None), (Setting(HOSTILE, (HOSTILE, "$data")),)
    hostile = replace(
        result,
        first=replace(result.first, stage="forward", names=(HOSTILE,), lines=lines, settings=settings, help=HOSTILE),
        runs=tuple(replace(run, name=HOSTILE) for run in result.runs),
        steps=[replace(step, modules={HOSTILE: 0.5}) for step in result.steps],
        notes=(HOSTILE,),
    )
    tab = visit(page(hostile))
    assert all(HOSTILE in tab.inner_text(part) for part in ("h1", "h2", "#sources", "dl", ".key", ".module.odd"))
    assert tab.locator("script").count() == 2


@pytest.mark.parametrize("words", [["--html", "."], ["--html", "x", "--json", "x"], ["--html", "train.py"]])
def test_a_bad_path_is_refused_before_the_records_are_read(words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["compare", *words, "a", "b"]) == 2
    assert "--html" in capfd.readouterr().err
