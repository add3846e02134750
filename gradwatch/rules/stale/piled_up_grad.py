"""`piled-up-grad`"""

from __future__ import annotations

from gradwatch.ledger.accounts import Account, Consulted, Pass, Source
from gradwatch.ledger.books import Ledger
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.subjects import Site
from gradwatch.model.values import Value
from gradwatch.rules.common import contamination
from gradwatch.rules.engine.rule import PATIENCE, TENSORS, Case, Rule, TraceLine, on


class PiledUpGrad(Rule):
    name = "piled-up-grad"
    group = "Stale"
    severity = "warning"
    summary = """
        With no update at all, repeated backward passes added into one `.grad` that the program reads as if it were
        fresh.
    """
    why = """
        `backward()` adds to `.grad` and never replaces it. A second saliency map, Jacobian row or run of a notebook
        cell therefore shows the sum of all the gradients so far.
    """
    wrong = """
        import torch

        w = torch.ones(3, requires_grad=True)
        for _ in range(3):
            (2 * w).sum().backward()
            print(w.grad)
    """
    right = """
        import torch

        w = torch.ones(3, requires_grad=True)
        for _ in range(3):
            (2 * w).sum().backward()
            print(w.grad)
            w.grad = None
    """
    limits = """
        Reading between the passes of a sum that an update later applies is taken for logging. So while a run goes on,
        the finding waits until the gradient is cleared.
    """
    evidence = """
        The size of the value read against that of the latest pass's own gradient, and the angle between them.
    """

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._sources: dict[Case, Source] = {}

    @on(Consulted)
    def consulted(self, fact: Consulted) -> None:
        account = fact.account
        if not account.read_before or not account.pending or (backward := account.pending[-1]).source.update:
            return
        case = self.record(backward.site.place, [account.leaf], lambda: self._case(account, backward, fact.site))
        if backward.site.place in self.incidents:
            self._sources[case] = backward.source
        subject = f"the gradient of `{account.leaf.name}` that was read"
        contamination.measure(case, [account], self.feedback, subject, "the latest pass's own", lambda p: p is backward)

    @on(ev.Cleared, ev.Died)
    def given_up(self, event: ev.Cleared | ev.Died) -> None:
        for case, origin in self._sources.items():
            if case.patience > 1 and event.leaf in case.leaves and not origin.update and not event.leaf.optimizers:
                case.patience, self.has_news = 1, True

    def is_standing(self, case: Case) -> bool:
        return self._sources[case].update is None

    def _case(self, account: Account, backward: Pass, read_at: Site) -> Case:
        clear = f"{account.leaf.name}.grad = None"
        story = [
            TraceLine("read", "the gradient is read", account.read_before),
            TraceLine("backward", "backward adds to it, with no clear in between", backward.site),
            TraceLine("read", "the sum is read", read_at),
        ]
        message = f"the gradient of {TENSORS} adds up over backward passes, but is read as if it were fresh"
        how = "call `zero_grad()` on the model" if account.leaf.is_attribute else f"set `{clear}`"
        advice = f"{how} before each `backward()`, or use `torch.autograd.grad`, which adds to nothing"
        values = [Value("backward passes since the last clear", str(account.depth))]
        fix = fixes.ClearBetweenReads(backward.site, account.read_before, read_at)
        return Case(backward.site, message, advice, backward.step, story, values=values, fix=fix, patience=PATIENCE)
