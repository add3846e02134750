"""Hands the measured sizes to the user's `log` function, once for each update."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from gradwatch.model.measures import UpdateMeasured

Log = Callable[[dict[str, float], int], object]
_REFUSED = re.compile(r"[^\w.-]+")
"""MLflow refuses brackets and quotes in a key."""


class Metrics:
    def __init__(self, log: Log, on_failure: Callable[[str], None]) -> None:
        self._log = log
        self._on_failure = on_failure
        self._waiting: list[UpdateMeasured] = []
        """Several optimizers may take part in one update."""
        self._logged_step = 0
        self._has_failed = False

    def add(self, event: UpdateMeasured) -> None:
        if event.step > self._logged_step and (event.optimizer or any(event.changes)):
            if self._waiting and self._waiting[0].step != event.step:
                self.flush()
            self._waiting.append(event)

    def flush(self) -> None:
        if not self._waiting:
            return
        events, self._waiting, self._logged_step = self._waiting, [], self._waiting[0].step
        try:
            self._log(_flat(events), self._logged_step)
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self._on_failure(f"`log` raised {type(error).__name__} at step {self._logged_step:,}: {error}"[:500])


def _flat(events: list[UpdateMeasured]) -> dict[str, float]:
    sizes = {leaf: pair for event in events for leaf, *pair in zip(event.leaves, event.grad_norms, event.changes)}
    metrics = {"grad_norm": math.hypot(*(norm or 0.0 for norm, _ in sizes.values()))}
    for event in events:
        if event.optimizer and event.rates:
            metrics[f"lr/{_safe(event.optimizer.name or event.optimizer.kind)}"] = max(event.rates.values())
    for leaf, pair in sizes.items():
        name = _safe(leaf.name if leaf.is_named else f"{leaf.name}{leaf.order}")
        metrics.update((f"{kind}/{name}", x) for kind, x in zip(("grad_norm", "change"), pair) if x is not None)
    return metrics


def _safe(name: str) -> str:
    return re.sub(r"\.+", ".", _REFUSED.sub(".", name)).strip(".")
