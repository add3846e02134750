"""Reports and programs that the tests of the views and the entry points share."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import warm

import gradwatch.report.sarif
from gradwatch.model.report import Bucket, Cohort, Edit, Finding, History, Location, Mark, RelatedLine, Series
from gradwatch.model.values import Value
from gradwatch.report.report import Report
from gradwatch.run.catalog import RULES

HOSTILE = "<script>alert(1)</script>[red]"
BACKWARD = Location("/project/train.py", 12, "loss.backward()")
UPDATE = Location(
    "/project/train.py",
    13,
    "trainer.advance()",
    Location("/venv/lib/site-packages/trainer/loop.py", 88, "self.optimizer.step()"),
)

# `backward()` is on line 9.
LOOP = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def train(steps, clear):
    for _ in range(steps):
        if clear:
            optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
"""

# Put before a program, it makes gradwatch fail as it would for a user: every rule raises when it is asked for verdicts.
BREAK_THE_WATCH = """\
import os, gradwatch.run.catalog
os.environ.pop("GRADWATCH_TESTING", None)
for rule in gradwatch.run.catalog.RULES.values():
    rule.verdicts = lambda *_, **__: 1 / 0
"""


def finding(**changes):
    stale = Finding(
        rule="stale-grad",
        severity="error",
        tensors=("model.weight", "model.bias"),
        location=BACKWARD,
        message="`model.*` is updated with gradient that an earlier update already used",
        help="call `optimizer.zero_grad()` before each backward pass",
        first_step=2,
        count=5,
        events=(
            RelatedLine("update", "this update uses the gradient", UPDATE, 1),
            RelatedLine("backward", "this pass adds to it", BACKWARD, 2),
        ),
        values=(Value("_version", "2", before="1"), Value("shape", "(1, 2)")),
        evidence="the update was 2.0 times the size of this step's gradient",
        edits=(Edit("/project/train.py", "0" * 64, 12, (), ("    optimizer.zero_grad()\r\n",)),),
    )
    return replace(stale, **changes)


def cohort(name="model.*", steps=range(1, 7), **changes):
    """A lane that is never cleared."""
    marks, previous = [], 0
    for step in steps:
        marks.append(Mark(2 * step, step, "backward", 0, step, gap=step != previous + 1))
        marks.append(Mark(2 * step + 1, step, "update", 1, step, "stale" if step > 1 else ""))
        previous = step
    lane = Cohort(
        name=name,
        count=2,
        names=("model.weight", "model.bias"),
        id=0x7F00DEADBEEF,
        version=previous,
        grad_version=previous - 1,
        accumulated=previous,
        backwards=previous,
        clears=0,
        updates=previous,
        last_backward=BACKWARD,
        last_update=UPDATE,
        lines=(BACKWARD, UPDATE),
        marks=tuple(marks),
    )
    return replace(lane, **changes)


def series(values, location=BACKWARD, name="optimizer", **changes):
    """A bucket for each value. `None` stands for NaN."""
    buckets = tuple(Bucket(step, step, 1, x, x, x, int(x is None)) for step, x in enumerate(values, 1))
    return Series(name, location, buckets, values[0], values[-1], **changes)


def history():
    return History(
        (series([1.5, 1.0, 0.75, None, 0.5, 0.25]),),
        (series([2.0, 4.0, 1.5, 1.0, 0.75, 0.5], UPDATE, clipped=3),),
        (series([0.0, 0.01, 0.008, 0.006, 0.004, 0.002], UPDATE),),
    )


def report(**changes):
    whole = Report([finding()], [cohort()], 2, 6, 6, first_loss=1.5, last_loss=0.25, root="/project")
    return replace(whole, **changes)


def hostile_report():
    """Every text that comes from the user's program is markup of some kind."""
    place = Location(f"/project/{HOSTILE}.py", 3, HOSTILE, Location(HOSTILE, 4, HOSTILE))
    found = finding(
        tensors=(HOSTILE,),
        location=place,
        message=f"`{HOSTILE}` is stale",
        help=f"[/bold] {HOSTILE} $script :smile: \x1b[2J \udc80",
        events=(RelatedLine("backward", HOSTILE, place, 2),),
        values=(Value(HOSTILE, HOSTILE, HOSTILE),),
        evidence=f"<img src=x onerror=alert(2)> {{0}} [link](1) {HOSTILE}",
        edits=(Edit(HOSTILE, "", 1, (HOSTILE,), (HOSTILE,)),),
    )
    lane = cohort(HOSTILE, count=1, names=(HOSTILE, "<!--<script>"), lines=(place, place))
    return report(findings=[found], tensors=[lane], unchecked=(HOSTILE,))


def sarif(report):
    return gradwatch.report.sarif.sarif(report, RULES, gradwatch.__version__)


def write(folder, text, name="train.py"):
    path = Path(folder, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def environment(**changes):
    unset = ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "PYTHONUNBUFFERED", "PYTEST_ADDOPTS")
    return {**{k: v for k, v in os.environ.items() if k not in unset}, "OMP_NUM_THREADS": "1", **changes}


def python(folder, *words, env=None, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 180, **options}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=folder, env=environment(**env or {}), encoding="utf-8", **options)


def command(folder, *words, is_fresh=False, **options):
    """Run gradwatch. Unless it has to be a fresh interpreter, or has options, it is forked from one that has torch."""
    runs_a_script = words[:1] in (("run",), ("check",), ("fix",), ("compare",))
    if is_fresh or options or "--seed" in words or not runs_a_script or sys.platform != "linux":
        return python(folder, "-m", "gradwatch", *words, **options)
    return warm.run(folder, list(map(str, words)), environment())
