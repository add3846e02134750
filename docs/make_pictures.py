"""Make the pictures in docs/ from real runs. Needs the `views` extra, and Chromium on PATH."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DOCS = Path(__file__).parent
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
SCHEDULED = """\
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)
for step in range(1, 81):
    x = torch.randn(256, 16)
    optimizer.zero_grad()
    (model(x) - x[:, :1] * x[:, 1:2]).square().mean().backward()
    optimizer.step()
    schedule.step()
"""
RETUNED = SCHEDULED.replace("    x = ", "    model[1].eps = 1e-5 if step < 20 else 0.1\n    x = ")


def gradwatch(folder: Path, *words: str, status: int = 0) -> None:
    """Run the command, and exit if it does not end with this status."""
    done = subprocess.run(
        [sys.executable, "-m", "gradwatch", *words], cwd=folder, capture_output=True, encoding="utf-8"
    )
    if done.returncode != status:
        sys.exit(done.stderr)


def run(script: str, folder: Path, *flags: str) -> None:
    """Watch the script, which leaves report.html in the folder."""
    (folder / "train.py").write_text(script, encoding="utf-8")
    gradwatch(folder, "run", "--html", "report.html", *flags, "train.py")


def keep(tab: Page, name: str, left_out: str) -> None:
    tab.add_style_tag(content=f"{left_out} {{ display: none !important }} main {{ padding-block: 1px .5em }}")
    tab.evaluate("scrollTo(0, 0)")
    tab.locator("main").screenshot(path=DOCS / name)
    tab.goto("about:blank")  # or the next report at this address would keep the chosen mark


def main() -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as driver:
        folder = Path(name)
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": 1200, "height": 1600}, device_scale_factor=1.5, offline=True)
        run(HALF_CLEARED, folder)
        tab.goto((folder / "report.html").as_uri())
        tab.locator(".mark:has(.flag)").first.click()
        keep(tab, "timeline.png", "h1, .gw-verdict, #findings, #course, #finder, #trained")
        run(SCHEDULED, folder, "--record", "good")
        tab.goto((folder / "report.html").as_uri())
        keep(tab, "course.png", "h1, .gw-verdict, #findings, #timeline")
        run(RETUNED, folder, "--record", "bad")
        gradwatch(folder, "compare", "good", "bad", "--html", "diff.html", status=3)
        tab.goto((folder / "diff.html").as_uri())
        keep(tab, "compare.png", "h1")


if __name__ == "__main__":
    main()
