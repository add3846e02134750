"""The manual's links lead somewhere, its samples are real, and its table of options is whole."""

import inspect
import re
import runpy
from pathlib import Path

import programs
import pytest

import gradwatch
from gradwatch.cli import main
from gradwatch.run.catalog import RULES

ROOT = Path(__file__).parent.parent
TOOL = runpy.run_path(str(ROOT / "docs" / "make_samples.py"))
SAMPLES = dict.fromkeys(found for page in TOOL["PAGES"] for found in TOOL["SAMPLE"].findall(page.read_text("utf-8")))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", TOOL["PAGES"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


@pytest.mark.slow
@pytest.mark.parametrize(("command", "sample"), SAMPLES, ids=[command for command, _ in SAMPLES])
def test_each_sample_is_what_its_command_prints(on_host, command, sample):
    def without_figures(text):
        """Another version of torch may draw other numbers."""
        return re.sub(r"[-\d.,e+]*\d|[▁-█]+", "", text).split()

    programs.need_saved_tensors()
    assert without_figures(TOOL["current"](command, sample)) == without_figures(sample)


def test_the_reference_has_every_flag_and_argument(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    flags = set(re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out)) - {"--help"}
    arguments = set(inspect.signature(gradwatch.watch).parameters) - {"function"}
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert flags and [name for name in (*flags, *arguments) if f"`{name}" not in reference] == []


def test_the_readme_lists_every_rule():
    assert [name for name in RULES if f"`{name}`" not in (ROOT / "README.md").read_text("utf-8")] == []
