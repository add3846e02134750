"""The HTML report, in a headless browser."""

import pytest
import samples
from pages import focused, is_in_sight
from samples import HOSTILE

from gradwatch.model.report import Location, Mark
from gradwatch.report.page import page
from gradwatch.report.report import Report

playwright = pytest.importorskip("playwright.sync_api")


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

    def tab_to(place, key="Tab"):
        for _ in range(10):
            if focused(tab) != place:
                press(key)

    tab_to("lane-0")
    assert "model.*: Step 1, backward pass" in press("ArrowRight")
    assert "model.*: Step 6, backward pass" in press("End", "ArrowLeft")
    assert "other: Step 6, backward pass" in press("ArrowDown")
    tab_to("finding-0", "Shift+Tab")
    assert "model.*: Step 2, update" in press("Enter")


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
    tab.fill("#search", "w9999")
    tab.locator(".lane").press("End")
    assert "w9999: Step 1,000,000" in tab.inner_text("#detail")
    assert tab.locator(".lane .gap").count() == 1


def test_light_and_dark(visit):
    def ground(scheme):
        tab = visit(page(Report()), color_scheme=scheme)
        assert "no backward pass" in tab.inner_text(".gw-verdict")
        return tab.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")

    assert ground("dark") < 50 < 200 < ground("light")


REBINDING = Location("/project/train.py", 15, "w = w - 0.1 * w.grad")
TURN = [("backward", 0, 1), ("update", 1, 1), ("clear", 1, 0)]


def lane(name, steps, turn=TURN, lost_at=None):
    """A lane that makes the same turn, of kinds, lines and depths, at each of the steps."""
    marks, previous = [], 0
    for step in steps:
        for index, (kind, line, depth) in enumerate(turn):
            fault = "lost" if (step, kind) == (lost_at, "clear") else ""
            order = 10 * step + ["backward", "update", "skip", "rebind", "clear"].index(kind)
            marks.append(Mark(order, step, kind, line, depth, fault, gap=index == 0 and step != previous + 1))
        previous = step
    lines = (samples.BACKWARD, samples.UPDATE, REBINDING)
    return samples.cohort(name, names=(name,), marks=tuple(marks), lines=lines)


def about(rule, name, step):
    return samples.finding(rule=rule, tensors=(name,), first_step=step, events=())


def long_run():
    """900 steps, of which each lane keeps the first, the last and a stretch of its own. The fault is at step 600."""
    kept = [[*range(1, 17), *range(middle - 16, middle + 16), *range(885, 901)] for middle in range(600, 0, -70)]
    lanes = [lane(f"w{index}", steps, lost_at=None if index else 600) for index, steps in enumerate(kept)]
    return samples.report(findings=[about("discarded-grad", "w0", 600)], tensors=lanes)


def names(tab):
    return tab.locator(".label code").all_inner_texts()


def test_the_page_opens_with_the_script_the_verdict_and_the_findings(visit):
    tab = visit(page(samples.report(script="/project/jobs/train.py")))
    assert (tab.inner_text("h1"), tab.title()) == ("jobs/train.py", "jobs/train.py · gradwatch")
    parts = [tab.locator(selector) for selector in ("h1", ".gw-verdict", ".gw-finding h3", "#timeline")]
    tops = [part.bounding_box()["y"] for part in parts]
    assert tops == sorted(tops)
    assert all(map(is_in_sight, parts[:3]))
    assert "crashed" not in tab.inner_text("main")


def test_a_hostile_script_name_stays_text(visit):
    tab = visit(page(samples.report(script=f"</title>{HOSTILE}$data")))
    assert tab.inner_text("h1") == f"</title>{HOSTILE}$data"


def test_search_looks_in_every_lane_after_a_finding_was_shown(visit):
    tab = visit(page(samples.report(tensors=[samples.cohort(), lane("other", [1, 2])])))
    tab.get_by_text("Show on the timeline").click()
    tab.fill("#search", "other")
    assert names(tab) == ["other"]
    assert tab.locator("[aria-pressed=true], .band").count() == 0


@pytest.mark.parametrize("way", ["another page", "a finding"])
def test_back_restores_the_search_and_applies_it(visit, way):
    tab = visit(page(samples.report(tensors=[samples.cohort(), lane("other", [1, 2])])))
    tab.fill("#search", "other")
    if way == "a finding":
        tab.get_by_text("Show on the timeline").click()
        assert (tab.input_value("#search"), names(tab)) == ("", ["model.*"])
    else:
        tab.goto("about:blank")
    tab.go_back()
    playwright.expect(tab.locator("#search")).to_have_value("other")
    assert names(tab) == ["other"]


@pytest.mark.parametrize(
    ("rule", "turn"), [("missing-grad", [("skip", 1, 0)]), ("orphaned-param", [("backward", 0, 1), ("skip", 1, 1)])]
)
def test_the_steps_that_skipped_a_tensor_are_marked(visit, rule, turn):
    lanes = [lane("body", range(1, 5)), lane("head", range(1, 5), turn)]
    tab = visit(page(samples.report(findings=[about(rule, "head", 1)], tensors=lanes)))
    assert names(tab) == ["head", "body"]
    assert f"error[{rule}]" in tab.locator(".label").first.inner_text()
    skips, updates = (
        tab.locator(f".lane .shape.{kind}").evaluate_all("all => all.map(node => node.getAttribute('transform'))")
        for kind in ("skip", "update")
    )
    assert len(skips) == 4 and skips == updates
    tab.get_by_text("Show on the timeline").click()
    assert "head: Step 1, skipped" in tab.inner_text("#detail")


@pytest.mark.parametrize("crashed", [True, False])
@pytest.mark.parametrize("step", [1, 2])
def test_a_rebound_leaf_leads_to_the_rebinding(visit, crashed, step):
    lanes = [lane("w", [1], [("backward", 0, 1), ("rebind", 2, 1)])]
    tab = visit(page(samples.report(findings=[about("rebound-leaf", "w", step)], tensors=lanes, crashed=crashed)))
    tab.get_by_text("Show on the timeline").click()
    detail = tab.inner_text("#detail")
    assert "Step 1, rebinding" in detail and REBINDING.source in detail
    assert ("The run crashed" in detail, "exception" in tab.inner_text(".gw-verdict")) == (crashed, crashed)
    assert tab.locator(".lane .crash").count() == crashed


def test_up_and_down_keep_the_moment_across_empty_and_short_lanes(visit):
    lanes = [lane("top", range(1, 7)), lane("empty", []), lane("short", [1]), lane("bottom", range(1, 7))]
    tab = visit(page(samples.report(findings=[], tensors=lanes)))
    tab.locator(".mark").nth(10).click()
    seen = []
    for key in ["ArrowDown"] * 3 + ["ArrowUp"] * 3:
        tab.keyboard.press(key)
        seen.append(tab.inner_text("#detail").partition(".")[0])
    between = ["empty: This lane has no events to show", "short: Step 1, clear"]
    assert seen == [*between, "bottom: Step 4, update", *reversed(between), "top: Step 4, update"]


@pytest.mark.parametrize("size", [(1280, 720), (1024, 560), (420, 740)], ids=str)
def test_the_chosen_mark_and_its_line_are_in_sight_together(visit, size):
    tab = visit(page(long_run()), viewport=dict(zip(("width", "height"), size)))
    tab.get_by_text("Show on the timeline").click()
    assert is_in_sight(tab.locator("#detail pre").last) and is_in_sight(tab.locator("[aria-selected=true]"))
    tab.get_by_text("Show all lanes").click()
    tab.locator(".mark").nth(1).click()
    for key in ["End", *["ArrowDown"] * 8, "Home"]:
        assert is_in_sight(tab.locator("#detail pre").last) and is_in_sight(tab.locator("[aria-selected=true]"))
        tab.keyboard.press(key)


def test_a_new_page_of_lanes_starts_at_its_top_left(visit):
    tab = visit(page(samples.report(findings=[], tensors=[lane(f"w{n}", range(1, 60)) for n in range(25)])))
    tab.get_by_text("Unfold").click()
    position = "box => [box.scrollLeft, box.scrollTop]"
    tab.locator("#lanes").evaluate("box => box.scrollTo(700, 500)")
    assert tab.locator("#lanes").evaluate(position) == [700, 500]
    tab.get_by_text("Next", exact=True).click()
    assert (names(tab)[0], tab.locator("#lanes").evaluate(position)) == ("w10", [0, 0])


def test_a_long_run_is_folded_round_its_fault(visit):
    report = long_run()
    tab = visit(page(report))
    box = tab.locator("#lanes")
    box.scroll_into_view_if_needed()
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert is_in_sight(tab.locator(".mark:has(.flag)"))
    assert {"step 1", "step 600", "step 900"} <= set(tab.locator(".lane").first.locator(".step").all_text_contents())
    tab.get_by_text("Unfold").click()
    assert tab.locator(".mark").count() == sum(len(cohort.marks) for cohort in report.tensors)
    assert is_in_sight(tab.locator(".mark:has(.flag)"))


def test_a_real_run_of_900_steps_shows_its_late_fault_without_scrolling_sideways(visit, tmp_path):
    samples.write(tmp_path, samples.LOOP + "train(600, True)\ntrain(300, False)")
    samples.command(tmp_path, "run", "--html", "out.html", "train.py")
    tab = visit((tmp_path / "out.html").read_text(encoding="utf-8"))
    box = tab.locator("#lanes")
    box.scroll_into_view_if_needed()
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    first_fault = tab.locator(".mark:has(.flag)").first
    assert is_in_sight(first_fault)
    assert first_fault.get_attribute("aria-label").startswith("Step 601,")


@pytest.mark.parametrize("unfolds", [False, True])
def test_what_is_left_out_of_a_lane_is_filled_and_labelled(visit, unfolds):
    tab = visit(page(long_run()))
    if unfolds:
        tab.get_by_text("Unfold").click()
    for each in tab.locator(".lane").all():
        spans = each.locator(".gap, .mark rect").evaluate_all(
            "all => all.map(node => node.getBBox()).map(box => [box.x, box.x + box.width])"
        )
        spans.sort()
        assert [end for _, end in spans[:-1]] == [start for start, _ in spans[1:]]
    words = " ".join(tab.locator(".lane").first.locator(".gap-label").all_text_contents())
    assert "left out between step 16 and 584" in words if unfolds else words.count("left out") == 2


def test_back_returns_the_keyboard_to_the_finding_and_forward_to_its_mark(see):
    tab = see(page(samples.report()))
    tab.locator("#finding-0").press("Enter")
    assert focused(tab) == "lane-0"
    tab.evaluate("history.back()")
    playwright.expect(tab.locator("#finding-0")).to_be_focused()
    assert is_in_sight(tab.locator("#finding-0")) and tab.inner_text("#detail") == ""
    tab.evaluate("history.forward()")
    playwright.expect(tab.locator("#lane-0")).to_be_focused()
    assert "Step 2, update" in tab.inner_text("#detail")


def test_a_finding_never_leads_to_a_mark_that_only_shares_its_step(visit):
    other = samples.finding(rule="wrong-mode", severity="warning", location=REBINDING, events=())
    tab = visit(page(samples.report(findings=[samples.finding(), other])))
    tab.get_by_text("Show its step").click()
    assert (focused(tab), tab.locator("[aria-selected=true], .band").count()) == ("onset-1", 0)
    assert REBINDING.source in tab.inner_text("#story")
    tab.keyboard.press("Enter")
    assert focused(tab) == "finding-1"
