"""Turns the casebook and the ledger into a report."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from gradwatch.blame import source
from gradwatch.ledger.accounts import Account
from gradwatch.ledger.books import Ledger
from gradwatch.model.labels import pattern, summarise
from gradwatch.model.report import Cohort, Finding, Location, Mark, RelatedLine
from gradwatch.model.subjects import Site
from gradwatch.rules.engine.rule import TENSORS
from gradwatch.rules.engine.runner import Entry
from gradwatch.run.settings import Settings

MOST_COHORTS = 200
_LONGEST_LINE = 300
_COMMENT = re.compile(r"#\s*gradwatch:\s*ignore(?:\[([^\]]*)\])?")


def locate(site: Site) -> Location:
    library = site.library and locate(Site(*site.library))
    return Location(site.file, site.line, source.text(site.file, site.line)[:_LONGEST_LINE], library)


def _is_silenced(rule: str, sites: Iterable[Site]) -> bool:
    for site in sites:
        statement = source.statement(site.place) if "gradwatch" in "".join(source.lines(site.file)) else None
        is_simple = statement is not None and not hasattr(statement, "body")
        span = range(statement.lineno, (statement.end_lineno or 0) + 1) if statement and is_simple else [site.line]
        for found in filter(None, (_COMMENT.search(source.text(site.file, line)) for line in span)):
            if found[1] is None or rule in re.split(r"[\s,]+", found[1]):
                return True
    return False


def finding(entry: Entry, settings: Settings, is_final: bool) -> Finding | None:
    """`None` where the user has asked to ignore it."""
    rule, case = entry.rule.name, entry.case
    beats = [(beat, beat.site) for beat in case.story if beat.site and beat.site.line]
    everyone = [*case.names, *(leaf.name for leaf in case.leaves)]
    names = [name for name in dict.fromkeys(everyone) if not settings.ignores(rule, name)]
    if (
        settings.ignores(rule)
        or (everyone and not names)
        or _is_silenced(rule, [case.site, *(site for _, site in beats)])
    ):
        entry.original.is_dismissed = True
        return None
    label, severity = summarise(names), case.severity or entry.rule.severity
    advice = case.help
    if severity == "warning":
        advice += f"; if this is meant, add `# gradwatch: ignore[{rule}]` to line {case.site.line}"
    found = Finding(
        rule,
        severity,
        tuple(names),
        locate(case.site),
        case.message.replace(TENSORS, label),
        advice.replace(TENSORS, label),
        case.first_step,
        case.count,
        tuple(
            RelatedLine(beat.kind, beat.text.replace(TENSORS, label), locate(site), beat.step) for beat, site in beats
        ),
        tuple(case.values),
        case.evidence,
        provisional=entry.is_provisional and not is_final,
    )
    if not is_final or not case.fix or severity == "note":
        return found
    from gradwatch.fixes import suggest  # late, so that a healthy run never loads it

    return replace(found, edits=suggest(case.fix, found.tensors))


def cohorts(ledger: Ledger, concerned: set[str]) -> list[Cohort]:
    """Leaves with one history share a row. Beyond the limit, the rows that a finding concerns are kept first."""
    groups: dict[object, list[Account]] = {}
    for account in ledger.all_accounts():
        is_short_lived = (
            account.leaf not in ledger.accounts and not account.leaf.is_attribute and account.backwards < 16
        )
        history = account.backwards, account.updates, account.clears, _outline(account)
        groups.setdefault(account.leaf.name if is_short_lived else history, []).append(account)
    rows = sorted(groups.values(), key=lambda accounts: accounts[0].leaf.name not in concerned)
    return [_cohort(accounts) for accounts in rows[:MOST_COHORTS]]


def _outline(account: Account) -> int:
    """Hand-written updates take a line for each tensor, which does not make their histories differ."""
    return hash(tuple((t.step, t.kind, t.depth, t.fault) for t in account.history.ticks() if t.kind != "read"))


def _cohort(accounts: list[Account]) -> Cohort:
    first, names = accounts[0], list(dict.fromkeys(account.leaf.name for account in accounts))
    ticks = first.history.ticks()
    lines = {site: index for index, site in enumerate(dict.fromkeys(tick.site._replace(callers=()) for tick in ticks))}
    shared = pattern(names)
    return Cohort(
        shared if shared != "*" else summarise(names).replace("`", "").partition(" (")[0],
        len(accounts),
        tuple(names[:8]),
        first.leaf.id,
        first.leaf.version,
        first.leaf.grad_version,
        first.depth,
        first.backwards,
        first.clears,
        first.updates,
        locate(first.last_pass.site) if first.last_pass else None,
        first.last_clear and locate(first.last_clear),
        locate(first.last_update.site) if first.last_update else None,
        tuple(map(locate, lines)),
        tuple(
            Mark(t.order, t.step, t.kind, lines[t.site._replace(callers=())], t.depth, t.fault, t.gap) for t in ticks
        ),
    )
