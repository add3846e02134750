"""`--steps N` makes exactly N updates, wherever N falls among the sampled steps."""

import os

import pytest
from programs import SGD

from gradwatch.cli.step_limit import StepLimit
from gradwatch.run.coordinator import Callbacks
from gradwatch.run.settings import Settings
from gradwatch.run.watcher import Watcher

LOOPS = {
    "plain": ("optimizer.zero_grad(); loss().backward(); optimizer.step()", 1),
    "clear last": ("loss().backward(); optimizer.step(); optimizer.zero_grad()", 1),
    "accumulation": ("[loss().backward() for _ in range(4)]; optimizer.step(); optimizer.zero_grad()", 4),
    "closure": ("optimizer.step(lambda: (optimizer.zero_grad(), loss().backward()))", 1),
    "by hand": ("model.zero_grad(); loss().backward(); [p.data.sub_(1e-3 * p.grad) for p in model.parameters()]", 1),
}


@pytest.mark.parametrize("steps", [1, 2, 48, 64, 65, 300])
@pytest.mark.parametrize("kind", LOOPS)
def test_it_stops_after_that_many_updates_with_no_finding(kind, steps):
    (body, passes), variables = LOOPS[kind], {}
    setup = SGD.replace("optimizer =", "# ") if kind == "by hand" else SGD
    watcher = Watcher(Settings(quiet=True), callbacks=Callbacks(on_update=StepLimit(steps, os.getpid()).on_update))
    watcher.start()
    try:
        with pytest.raises(SystemExit):
            exec(f"{setup}\nfor done in range(1000): {body}", variables)
    finally:
        report = watcher.stop(cut_short=True)
    assert (report.findings, report.updates, report.backwards, variables["done"]) == ([], steps, steps * passes, steps)
