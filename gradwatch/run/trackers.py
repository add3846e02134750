"""This module implements `log="wandb"` and `log="mlflow"`, which `metrics.py` logs through.

Each writes to the run that the program has made active, or to the W&B run whose own `log` method was given. It never
starts a run, and never moves that run's step.
"""

from __future__ import annotations

import importlib.util
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any

from gradwatch.model.errors import UsageError

Log = Callable[[dict[str, float], int], object]


class Tracker:
    """A tracker stands for a logging service whose active run may change, or be missing, while the program runs."""

    name: str

    def bind(self) -> Log | None:
        """Return a function that writes to the run that is active now, if there is one."""
        raise NotImplementedError


class _Wandb(Tracker):
    """This tracker logs to Weights & Biases, against a step metric of its own."""

    name = "wandb"

    def __init__(self, chosen: Any = None) -> None:
        """`chosen` is a run to write to, in place of the active one."""
        self._chosen = chosen
        self._run: Any = None
        """The step metric has been defined for this run."""

    def bind(self) -> Log | None:
        wandb = sys.modules.get("wandb")
        if wandb is None or (run := self._chosen or getattr(wandb, "run", None)) is None:
            return None

        def log(metrics: dict[str, float], step: int) -> None:
            if run is not self._chosen and wandb.run is not run:  # it has finished
                return
            if run is not self._run:
                self._run = run
                run.define_metric("gradwatch/step", hidden=True)
                run.define_metric("gradwatch*", step_metric="gradwatch/step", step_sync=False)
            # A commit would move the run's step, and W&B drops whatever the program then logs for an earlier one.
            run.log({**_prefixed(metrics), "gradwatch/step": step}, commit=False)

        return log


class _Mlflow(Tracker):
    """This tracker logs to MLflow through a client, which unlike `mlflow.log_metrics` never starts a run."""

    name = "mlflow"

    def bind(self) -> Log | None:
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or (run := mlflow.active_run()) is None:
            return None
        client = mlflow.MlflowClient()

        def log(metrics: dict[str, float], step: int) -> None:
            now = int(1000 * time.time())
            batch = [mlflow.entities.Metric(key, value, now, step) for key, value in _prefixed(metrics).items()]
            client.log_batch(run.info.run_id, batch)

        return log


_TRACKERS = {kind.name: kind for kind in (_Wandb, _Mlflow)}


def tracker(log: Log | str) -> Log | Tracker:
    """Return the tracker that a `log` argument stands for, or else the user's function as it is.

    `wandb.log` and `mlflow.log_metrics` get a tracker too. Called directly, the first would drop the program's own
    metrics, and the second could open a run.
    """
    if isinstance(log, str):
        return _named(log)
    if log is getattr(sys.modules.get("mlflow"), "log_metrics", None):
        return _Mlflow()
    wandb = sys.modules.get("wandb")
    # Outside a run `wandb.log` is a stand-in of that name, and inside one it is that run's `log`.
    if wandb and inspect.isfunction(log) and log.__name__ == "wandb.log":
        return _Wandb()
    run_class = getattr(sys.modules.get("wandb.sdk.wandb_run"), "Run", ())
    if wandb and inspect.ismethod(log) and isinstance(log.__self__, run_class) and log == log.__self__.log:
        return _Wandb(None if log.__self__ is wandb.run else log.__self__)
    return log


def _named(name: str) -> Tracker:
    """Return the tracker of this name, or raise `UsageError` if there is none or its package is missing."""
    if name not in _TRACKERS:
        raise UsageError(f'`log` is a function of `metrics` and `step`, "wandb" or "mlflow", not {name!r}')
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        raise UsageError(f'`log="{name}"` needs that package: run `pip install {name}`')
    return _TRACKERS[name]()


def _prefixed(metrics: dict[str, float]) -> dict[str, float]:
    """Put `gradwatch` before each key, so that none collides with one of the program's.

    MLflow stores a key as a path, so `gradwatch/lr` cannot exist beside `gradwatch/lr/adam`. A key that has a slash
    therefore becomes `gradwatch.lr/adam`.
    """
    return {f"gradwatch{'.' if '/' in key else '/'}{key}": value for key, value in metrics.items()}
