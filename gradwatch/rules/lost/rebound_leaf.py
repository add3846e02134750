"""`rebound-leaf`"""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator

from gradwatch.blame import source
from gradwatch.model import events as ev
from gradwatch.model import fixes
from gradwatch.model.labels import counted
from gradwatch.model.subjects import Site
from gradwatch.model.values import Value
from gradwatch.rules.common.queries import grouped, read_in_vain, unmoved
from gradwatch.rules.engine.rule import TENSORS, Case, Rule, TraceLine, on

_HARM = {
    "read": "its `.grad` is `None` here",
    "backward": "the loss no longer depends on any leaf, so backward fails",
    "step": "the optimizer still holds the old tensor, which has no gradient",
}


class ReboundLeaf(Rule):
    name = "rebound-leaf"
    group = "Lost"
    severity = "error"
    explains = (
        "missing-grad",
        "orphaned-param",
        "unoptimized-param",
        "missing-step",
        "non-leaf-param",
        "piled-up-grad",
        "discarded-grad",
        "ghost-update",
        "reused-grad",
    )
    summary = """
        An update made a new tensor (`w = w - lr * w.grad`), so the name no longer refers to the leaf.
    """
    why = """
        `w - lr * w.grad` is a new tensor, and `w =` only moves the name to it. Under `no_grad` the new tensor has no
        gradient at all. With tracking on it is the result of an operation, and PyTorch fills `.grad` only for leaves.
        Either way `w.grad` is `None` from then on, and an optimizer goes on holding the old tensor.
    """
    wrong = """
        import torch

        w = torch.tensor(0.0, requires_grad=True)
        for _ in range(5):
            ((w - 3) ** 2).backward()
            with torch.no_grad():
                w = w - 0.1 * w.grad
            w.grad.zero_()
    """
    right = """
        import torch

        w = torch.tensor(0.0, requires_grad=True)
        for _ in range(5):
            ((w - 3) ** 2).backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
            w.grad.zero_()
    """
    limits = """
        It speaks once the program trips over the new tensor, since making it a trainable leaf again is a correct
        functional update. It follows up to 64 leaves that variables, attributes, lists or dicts hold.
    """
    evidence = """
        How many updates the leaf got before its name moved on. There is no size to measure, as training of that
        tensor stops.
    """

    @on(ev.Rebound)
    def rebound(self, event: ev.Rebound) -> None:
        key = next(
            (
                key
                for key, case in self.incidents.items()
                if case.counted_at == (self.ledger.backwards, self.ledger.step)
            ),
            event.site.place,
        )
        key = next((key for key, case in self.incidents.items() if event.leaf in case.leaves), key)
        case = self.record(key, [event.leaf], lambda: self._case(event))
        if not any(beat.site == event.site for beat in case.story) and len(case.story) < 12:
            case.story.insert(-1, TraceLine("rebind", f"`{event.name}` now names a new tensor", event.site))
            if isinstance(case.fix, fixes.UpdateInPlace):
                case.fix = dataclasses.replace(case.fix, others=(*case.fix.others, event.site))

    def _case(self, event: ev.Rebound) -> Case:
        account = next((a for a in self.ledger.all_accounts() if a.leaf is event.leaf), None)
        backward = account.last_pass if account else None
        story = [
            TraceLine("backward", "backward fills the leaf's `.grad`", backward.site if backward else None),
            TraceLine("rebind", f"`{event.name}` now names a new tensor", event.site),
            TraceLine("harm", _HARM[event.harm], event.harm_site),
        ]
        values = [
            Value(name, show(after), show(before))
            for name, show, before, after in zip(
                ("id()", "_version", "is_leaf", "requires_grad"), (hex, str, str, str), event.before, event.after
            )
        ]
        how = f"`{event.name}.copy_(…)`" if event.harm == "step" else f"`{event.name} -= …`"
        advice = f"change the tensor in place, under `torch.no_grad()`: write {how} instead of `{event.name} = …`"
        message = f"an assignment replaces {TENSORS} with a new tensor, which is never trained"
        evidence = (
            f"the leaf had {counted(account.updates, 'update')} in place before its name moved on" if account else None
        )
        return Case(
            event.site,
            message,
            advice,
            backward.step if backward else self.ledger.step,
            story,
            values=values,
            evidence=evidence,
            fix=fixes.UpdateInPlace(event.site, is_in_optimizer=event.harm == "step"),
        )

    def verdicts(self, is_cut_short: bool) -> Iterator[Case]:
        """`for p in parameters: p = p - lr * p.grad` rebinds only the loop's variable, and nothing trips over it."""
        for site, accounts in grouped(read_in_vain(self.ledger), lambda account: account.last_read).items():
            if site and (name := _rebound_loop_variable(site)):
                story = [TraceLine("rebind", f"the result goes to the loop's variable `{name}`, and is dropped", site)]
                message = f"the update makes a new tensor and leaves {TENSORS} unchanged"
                advice = (
                    f"change the tensor in place, under `torch.no_grad()`: write `{name} -= …` instead of `{name} = …`"
                )
                leaves, count = dict.fromkeys(account.leaf for account in accounts), accounts[0].reads
                evidence = unmoved(accounts, self.ledger, count)
                yield Case(
                    site,
                    message,
                    advice,
                    accounts[0].first_step,
                    story,
                    leaves,
                    count=count,
                    evidence=evidence,
                    fix=fixes.UpdateInPlace(site),
                    least=2,
                    patience=8,
                )


def _rebound_loop_variable(site: Site) -> str | None:
    statement = source.statement(site.place)
    if not isinstance(statement, ast.Assign) or not isinstance(target := statement.targets[0], ast.Name):
        return None
    loops = (node for node in source.tree(site.file).ancestors(statement) if isinstance(node, ast.For))
    loop = next((node for node in loops if target.id in source.mentions(node.target)), None)
    if (
        loop is None
        or not isinstance(statement.value, ast.BinOp)
        or source.last_name(statement.value.left) not in (target.id, "data")
    ):
        return None
    later = (node for node in loop.body if node.lineno > statement.lineno)
    is_kept = any(
        target.id in source.mentions(node) and not {"grad", "requires_grad", "requires_grad_"} & source.mentions(node)
        for node in later
    )
    return None if is_kept else target.id
