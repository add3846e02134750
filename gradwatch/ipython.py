"""This module is the IPython extension: `%load_ext gradwatch`, `%gradwatch` and `%%gradwatch`.

Loading it starts one watch that lasts across cells, and shows each new error or warning under the cell in which it was
found. Notes appear only in a whole report, which `%gradwatch` shows. `%gradwatch why` explains a missing gradient from
what that watch has recorded. `%%gradwatch` runs one cell under a second watch, with a report of its own.
"""

from __future__ import annotations

import ast
import io
from dataclasses import dataclass, replace
from typing import Any

from gradwatch.model.errors import UsageError
from gradwatch.model.report import Finding, Incident
from gradwatch.report import page
from gradwatch.report.announce import Announcer
from gradwatch.report.merge import Identity, identity
from gradwatch.report.report import Report
from gradwatch.report.streams import render
from gradwatch.run import reasons
from gradwatch.run.settings import Settings, resolve
from gradwatch.run.watcher import Watcher

_extensions: dict[Any, _Extension] = {}


def load_ipython_extension(shell: Any) -> None:
    """Start watching the kernel, and register the magics."""
    if shell not in _extensions:
        _extensions[shell] = _Extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Remove the watch, its hooks and the magics."""
    if extension := _extensions.pop(shell, None):
        extension.close()


@dataclass(frozen=True)
class _Output:
    """A notebook displays this as HTML, and a terminal as the console's text."""

    report: Report
    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return render(self.report, io.StringIO()).strip("\n")


class _Extension:
    """This holds one shell's watch and magics.

    It is also the watch's announcer: the watch calls `finding` and `incident` for each new one, and `final` as it ends.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._settings = _settings()
        self._announcer = Announcer(quiet=self._settings.quiet)
        self._watcher: Watcher | None = None
        self._counts: dict[Identity, int] = {}
        """This holds the findings shown so far, and how often each had happened by then."""
        self._is_live = False
        """This is true while a cell runs under the kernel's watch alone, so that findings are printed as they come."""
        self._has_own_report = False
        """This is true for a `%%gradwatch` cell, whose findings the kernel's watch need not show again."""
        self._start()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        shell.register_magic_function(self.line_magic, "line", "gradwatch")
        shell.register_magic_function(self.cell_magic, "cell", "gradwatch")

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        for magics in self._shell.magics_manager.magics.values():
            magics.pop("gradwatch", None)
        self._stop()

    def line_magic(self, line: str) -> None:
        """Show the report on the kernel so far.

        `%gradwatch off` ends the kernel's watch and keeps the magics. `%gradwatch on` starts a new one.
        `%gradwatch why EXPRESSION` says why a tensor got no gradient from the latest backward pass.
        """
        word = line.partition("#")[0].strip()
        if word in ("on", "off"):
            self._stop()
            if word == "on":
                self._start()
        elif word.split()[:1] == ["why"]:
            self._why(line.strip().removeprefix("why").strip())
        elif word:
            raise _usage_error(f"%gradwatch takes `on`, `off`, `why EXPRESSION` or nothing, not {word!r}")
        elif self._watcher is None:
            raise _usage_error("the kernel is not being watched; start with `%gradwatch on`")
        else:
            report = replace(self._watcher.review(), complete=True)
            _display(report, page.fragment(report))

    def _why(self, expression: str) -> None:
        """Evaluate an expression, and show why that tensor got no gradient from the latest backward pass."""
        from IPython.display import display

        if not (name := expression.partition("#")[0].strip()):
            raise _usage_error("`%gradwatch why` needs a tensor, as in `%gradwatch why model.head.weight`")
        tensor = self._shell.ev(expression)
        try:
            display(reasons.for_latest_pass(tensor, name, self._watcher.ledger() if self._watcher else None))
        except UsageError as error:
            raise _usage_error(str(error)) from None

    def cell_magic(self, line: str, cell: str) -> Any:
        """Watch this cell alone, and show its report. Rules to ignore may follow: `%%gradwatch missing-grad`."""
        watcher = Watcher(replace(_settings(line.partition("#")[0].split()), quiet=True))
        self._is_live = False
        self._has_own_report = True
        error = None
        watcher.start()
        try:
            return self._execute(cell)
        except BaseException as raised:
            error = raised
            raise
        finally:
            report = watcher.stop(error)
            _display(report, page.fragment(report))

    def finding(self, finding: Finding, report: Report, moved_from: Finding | None = None) -> None:
        """Print a line at once, as the cell may run for hours. The details follow when the cell ends."""
        if self._is_live and finding.severity != "note":
            self._announcer.finding(finding, report, moved_from)

    def incident(self, incident: Incident, report: Report) -> None:
        """Print a line about a spike or a NaN in the loss or the gradient."""
        self._announcer.incident(incident, report)

    def final(self, report: Report) -> None:
        """Do nothing, since every finding has been shown under its cell already."""

    def _start(self) -> None:
        self._counts = {}
        self._is_live = True
        self._watcher = Watcher(self._settings, announcer=self)
        self._watcher.start()

    def _stop(self) -> None:
        self._is_live = False
        if self._watcher is not None:
            self._watcher.stop(cut_short=True)
            self._watcher = None

    def _execute(self, cell: str) -> Any:
        """Run the cell's body here, so that an exception fails the cell. Return its last expression's value."""
        shell = self._shell
        body = shell.transform_cell(cell)
        skipped = len(cell) - len(cell.lstrip("\n"))
        source = "\n" * (1 + skipped) + body  # lines count from the magic's own
        name = shell.compile.cache(source, self._cell_number, raw_code=source)
        tree = shell.transform_ast(shell.compile.ast_parse(source, name))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(shell.compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)
        if last is None:
            return None
        return eval(shell.compile(ast.Expression(last.value), name, "eval"), shell.user_global_ns, shell.user_ns)

    @property
    def _cell_number(self) -> int:
        running = getattr(self._shell.displayhook, "exec_result", None)
        return int(getattr(running, "execution_count", None) or self._shell.execution_count)

    def _before_cell(self, info: object) -> None:
        self._is_live = True
        self._has_own_report = False

    def _after_cell(self, result: Any) -> None:
        """Show the findings that are new since the last cell, and a line for each old one that has happened again."""
        self._is_live = False
        if self._watcher is None:
            return
        report = self._watcher.review(getattr(result, "error_in_exec", None))
        faults = {identity(finding, report.root): finding for finding in report.findings if finding.severity != "note"}
        shown = self._counts
        self._counts = {key: finding.count for key, finding in faults.items()}
        if self._settings.quiet or self._has_own_report:
            return
        # Running a cell again wipes its output, so a finding that has happened again is said again, in one line.
        for key, finding in faults.items():
            if finding.count > shown.get(key, finding.count):
                self._announcer.finding(finding, report)
        if new := [finding for key, finding in faults.items() if key not in shown]:
            _display(
                replace(report, findings=new, complete=True, unmatched=()), page.findings_fragment(new, report.root)
            )


def _settings(ignore: list[str] | None = None) -> Settings:
    try:
        return resolve(ignore=ignore)
    except UsageError as error:
        raise _usage_error(str(error)) from None


def _usage_error(message: str) -> Exception:
    """Return IPython's own kind of usage error, which it shows as one line with no traceback."""
    from IPython.core.error import UsageError as ShellUsageError

    return ShellUsageError(message)


def _display(report: Report, html: str) -> None:
    from IPython.display import display

    display(_Output(report, html))
