"""Write docs/rules.md from the text beside each rule."""

from pathlib import Path

from gradwatch.cli.explain import markdown

Path(__file__).with_name("rules.md").write_text(markdown(), encoding="utf-8")
