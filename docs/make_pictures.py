"""Make docs/console.png and docs/timeline.png from real runs. Needs the `views` extra, and Chromium on PATH."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

DOCS = Path(__file__).parent
PALETTE = [(20, 24, 29), (255, 123, 114), (86, 211, 100), (227, 179, 65)]
PALETTE += [(121, 192, 255), (210, 168, 255), (86, 212, 221), (230, 237, 243)]

FORGOTTEN_CLEAR = """\
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(32, 4), torch.randn(32, 1)
for step in range(12):
    loss = (model(x) - y).square().mean()
    loss.backward()
    optimizer.step()
"""
HALF_CLEARED = """\
import torch

torch.manual_seed(0)
encoder, head = torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.01)
x, y = torch.randn(32, 4), torch.randn(32, 1)
for step in range(9):
    loss = (head(encoder(x)) - y).square().mean()
    loss.backward()
    optimizer.step()
    encoder.zero_grad()
"""


def run(script: str, folder: Path) -> str:
    """Run the script under gradwatch, which leaves report.html in the folder, and return its coloured stderr."""
    (folder / "train.py").write_text(script, encoding="utf-8")
    env = {**os.environ, "FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": "88"}
    command = [sys.executable, "-m", "gradwatch", "run", "--html", "report.html", "train.py"]
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, encoding="utf-8").stderr


def terminal(output: str) -> str:
    console = Console(record=True, width=88, file=io.StringIO())
    console.print(Text("$ gradwatch run train.py"), Text.from_ansi(output.rstrip()), sep="\n")
    style = "display: inline-block; margin: 0; padding: 1.2em; font: 14px/1.35 'DejaVu Sans Mono', monospace"
    template = f'<pre style="{style}; color: {{foreground}}; background: {{background}}">{{code}}</pre>'
    theme = TerminalTheme(PALETTE[0], PALETTE[-1], PALETTE)
    return console.export_html(theme=theme, code_format=template, inline_styles=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        folder = Path(name)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1120, "height": 900}, device_scale_factor=1.5, offline=True)
        tab.set_content(terminal(run(FORGOTTEN_CLEAR, folder)))
        tab.locator("pre").screenshot(path=DOCS / "console.png")
        run(HALF_CLEARED, folder)
        tab.goto((folder / "report.html").as_uri())
        tab.locator(".mark:has(.flag)").first.click()
        tab.add_style_tag(content="#timeline { padding: 1px 1em .5em }")
        tab.locator("#timeline").screenshot(path=DOCS / "timeline.png")


if __name__ == "__main__":
    main()
