import io
import os

import pytest
import samples

from gradwatch.model.report import Location
from gradwatch.report.report import Report
from gradwatch.report.streams import findings_to_stderr

EXPECTED = """
severity  rule        tensors                      step  count  location
───────────────────────────────────────────────────────────────────────────
error     stale-grad  model.weight and model.bias     2      5  train.py:12

error[stale-grad]: `model.*` is updated with gradient that an earlier update
already used
  --> train.py:12, first at step 2, 5 times
   12 │ loss.backward()     this pass adds to it
   13 │ trainer.advance()   step 1: this update uses the gradient
      │   in trainer/loop.py:88
values: _version 1 → 2; shape (1, 2)
evidence: the update was 2.0 times the size of this step's gradient
help: call `optimizer.zero_grad()` before each backward pass
    + │ optimizer.zero_grad()

                               passes     backward
tensors              _version    held       passes  clears      updates
───────────────────────────────────────────────────────────────────────
model.* (2 tensors)         6       6            6       0            6
id 0x7f00deadbeef      grad 5          train.py:12          train.py:13

gradwatch: 1 error in 2 tensors and 6 updates
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


def text_of(report, **options):
    buffer = io.StringIO()
    report.print(file=buffer, **options)
    return buffer.getvalue()


def test_the_whole_report():
    assert text_of(samples.report(), tensors=True) == EXPECTED


def test_a_clean_run_gets_one_line():
    report = samples.report(findings=[], backwards=2_000_000, updates=1_000_000, ignored=2)
    line = "gradwatch: no findings in 2 tensors, 2,000,000 backward passes and 1,000,000 updates; 2 findings ignored\n"
    assert text_of(report) == line


def test_no_backward_pass_is_not_clean():
    assert text_of(Report()) == "gradwatch: no backward pass was seen, so nothing was checked\n"


def test_notes_are_shown():
    text = text_of(samples.report(findings=[samples.finding(severity="note")]))
    assert "note[stale-grad]" in text
    assert "gradwatch: 1 note in 2 tensors" in text


def test_limits_of_the_verdict_are_stated():
    text = text_of(samples.report(findings=[], complete=False, unchecked=("the compiled step was not seen",)))
    assert "incomplete: " in text
    assert "unchecked: the compiled step was not seen" in text
    assert "no findings so far" in text


def test_provisional_ranked_and_unplaced_findings_say_so():
    text = text_of(
        samples.report(findings=[samples.finding(provisional=True, ranks=(0, 1, 2, 5), location=Location())])
    )
    assert all(phrase in text for phrase in ("provisional", "ranks 0-2, 5", "unknown line"))


def test_users_text_stays_text():
    text = text_of(samples.hostile_report(), tensors=True)
    assert f"help: [/bold] {samples.HOSTILE} $script :smile: \\x1b[2J \\udc80" in text
    assert "\x1b" not in text


def test_long_text_wraps_within_80_columns_and_none_is_lost():
    place = Location("/project/" + "folder/" * 20 + "a_long_name_for_a_training_script.py", 1234, "q" * 200)
    found = samples.finding(rule="unoptimized-param", tensors=("z" * 150,), location=place, count=10**6)
    text = text_of(samples.report(findings=[found]))
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("q") == 200
    assert "unoptimized-param  " in text
    assert "…" not in text


def test_text_to_copy_is_not_wrapped():
    found = samples.finding(help="word " * 12 + "add `# gradwatch: ignore[stale-grad]`")
    assert "`# gradwatch: ignore[stale-grad]`" in text_of(samples.report(findings=[found]))


def test_an_ascii_stream_can_take_it():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    samples.report(findings=[samples.finding(message="41° away")]).print(file=stream)
    stream.seek(0)
    assert "41\\xb0 away" in stream.read()


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_declines(monkeypatch, no_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    reader, writer = pytest.importorskip("pty").openpty()
    with open(writer, "w") as terminal:
        samples.report(findings=[]).print(file=terminal)
        terminal.flush()
        assert (b"\x1b[" in os.read(reader, 4096)) is not bool(no_color)
    os.close(reader)


def test_printing_leaves_the_random_generator_alone(tmp_path):
    code = """
import random, gradwatch
random.seed(0)
gradwatch.Report().print()
assert random.random() == random.Random(0).random()
"""
    assert samples.python(tmp_path, "-c", code).returncode == 0


@pytest.mark.parametrize(
    ("last_well", "phrase"),
    [(32, "began between steps 33 and 40"), (0, "already there when first checked, at step 40")],
)
def test_a_sampled_finding_claims_no_first_step_and_no_exact_count(last_well, phrase):
    report = samples.report(findings=[samples.finding(first_step=40, last_well=last_well)])
    table, _, rest = " ".join(text_of(report).split()).partition("error[stale-grad]")
    assert "by 40 5+" in table and "first at" not in table + rest
    for text in (rest, report._repr_html_()):
        assert f"{phrase}, seen 5 times in spot checks" in text


def test_a_failed_watch_is_not_clean():
    assert text_of(samples.report(findings=[], failed=True)).startswith("gradwatch: the watch failed; no findings in 2")


def test_the_closing_lines_tell_how_the_run_went():
    assert text_of(samples.report(findings=[], history=samples.history())).splitlines() == [
        "gradwatch: no findings in 2 tensors and 6 updates",
        "  loss           1.5 → 0.25  █▅▄!▂▁  NaN or infinite 1 of 6 times",
        "  gradient norm  2 → 0.5     ▄█▃▂▁▁  clipped in 50% of updates",
        "  learning rate  0 → 0.002   ▁█▇▅▄▂  peak 0.01 at step 2",
    ]


def test_after_a_crash_the_line_begins_with_the_exception():
    text = text_of(samples.report(findings=[], crashed=True, exception="KeyError: '[red]'"))
    assert text == "gradwatch: KeyError: '[red]'; no findings in 2 tensors and 6 updates\n"


@pytest.mark.parametrize(("columns", "terminal_width"), [(None, 200), (None, 50), ("10", 80), ("120", 80)])
def test_findings_alone_are_as_wide_as_in_the_report(monkeypatch, capsys, columns, terminal_width):
    monkeypatch.setattr(os, "get_terminal_size", lambda *_: os.terminal_size((terminal_width, 24)))
    if columns:
        monkeypatch.setenv("COLUMNS", columns)
    report = samples.report()
    findings_to_stderr(report.findings, report.root)
    details = capsys.readouterr().err
    assert "error[stale-grad]" in details
    assert details in text_of(report)
