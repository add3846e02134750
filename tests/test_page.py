"""The HTML report, in headless Chromium."""

import shutil

import pytest
import samples
from samples import HOSTILE

from gradwatch.report.page import page
from gradwatch.report.report import Report

playwright = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and afterwards checks that it raised no dialog, logged no error and asked for no other file."""
    trouble, tabs = [], []

    def open_tab(text, **options):
        path = tmp_path / "report.html"
        path.write_text(text, encoding="utf-8")
        tab = browser.new_page(offline=True, **options)
        tabs.append(tab)
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        tab.goto(path.as_uri())
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert trouble == []


def test_a_real_missing_zero_grad_is_a_staircase_that_never_comes_down(visit, tmp_path):
    samples.write(tmp_path, samples.LOOP + "train(6, False)")
    samples.command(tmp_path, "run", "--html", "out.html", "train.py")
    tab = visit((tmp_path / "out.html").read_text(encoding="utf-8"))
    lane = tab.locator(".lane").first
    heights = lane.locator(".held").evaluate_all("areas => areas.map(area => area.getBBox().height)")
    assert heights == sorted(heights)
    assert len(set(heights)) == 6
    assert "stale gradient" in lane.inner_text()
    assert lane.locator(".flag").count() > 0
    tab.get_by_text("Show on the timeline").click()
    assert "Step 2" in tab.inner_text("#detail")


def test_choosing_a_finding_shows_its_lane_and_steps(visit):
    other = samples.cohort("other", names=("other",))
    tab = visit(page(samples.report(tensors=[other, samples.cohort()])))
    tab.get_by_text("Show on the timeline").click()
    assert tab.locator(".label code").all_inner_texts() == ["model.*"]
    assert tab.locator(".band").evaluate_all("bands => bands.map(band => band.dataset.step)") == ["1", "2"]
    tab.get_by_text("Show all lanes").click()
    assert (tab.locator(".lane").count(), tab.locator(".band").count()) == (2, 0)


def test_choosing_a_mark_shows_its_line(visit):
    tab = visit(page(samples.report()))
    tab.locator(".mark").nth(3).click()
    detail = tab.inner_text("#detail")
    assert all(part in detail for part in ("Step 2, update", "train.py:13", "trainer.advance()", "trainer/loop.py:88"))


def test_the_keyboard_reaches_everything(visit):
    tab = visit(page(samples.report(tensors=[samples.cohort(), samples.cohort("other", names=())])))

    def press(*keys):
        for key in keys:
            tab.keyboard.press(key)
        return tab.inner_text("#detail")

    assert "model.*: Step 1, backward pass" in press("Tab", "Tab", "ArrowRight")
    assert "model.*: Step 6, backward pass" in press("End", "ArrowLeft")
    assert "other: Step 6, backward pass" in press("ArrowDown")
    assert "model.*: Step 2, update" in press("Tab", "Enter")


def test_a_hostile_name_stays_text(visit):
    tab = visit(page(samples.hostile_report()))
    tab.get_by_text("Show on the timeline").click()
    assert tab.inner_text(".label code") == HOSTILE
    assert HOSTILE in tab.inner_text("#detail")
    assert HOSTILE in tab.inner_text(".gw-finding h3")
    assert (tab.locator("script").count(), tab.locator("img").count()) == (2, 0)


def test_the_notebook_fragment_needs_no_policy_to_be_safe(visit):
    tab = visit(samples.hostile_report()._repr_html_())
    assert HOSTILE in tab.inner_text("h3")
    assert tab.locator("script, img").count() == 0


def test_ten_thousand_lanes_and_a_million_steps_draw_one_page(visit):
    marks = samples.cohort(steps=[1, 2, 3, 999_999, 1_000_000]).marks
    lanes = [samples.cohort(f"w{index}", steps=(), names=(), marks=marks) for index in range(10_000)]
    tab = visit(page(samples.report(tensors=lanes)))
    assert tab.locator("*").count() < 5000
    tab.get_by_text("Next", exact=True).click()
    assert tab.inner_text("#status") == "Lanes 11 to 20 of 10,000"
    tab.fill("#filter", "w9999")
    tab.locator(".lane").press("End")
    assert "w9999: Step 1,000,000" in tab.inner_text("#detail")
    assert tab.locator(".lane .gap").count() == 1


def test_light_and_dark(visit):
    def ground(scheme):
        tab = visit(page(Report()), color_scheme=scheme)
        assert "no backward pass" in tab.inner_text(".gw-verdict")
        return tab.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    assert ground("dark") < 50 < 200 < ground("light")
