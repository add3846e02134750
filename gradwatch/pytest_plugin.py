"""This module is the pytest plugin, which watches tests and fails those with a gradient error or warning.

pytest loads it in every project, so it watches a test only under `--gradwatch` or `--gradwatch-experiments`, or if the
test has the `gradwatch` marker or fixture. Findings do not fail a test that takes the fixture, or a session that writes
a *baseline*, which is a file of accepted findings. A failure of gradwatch itself fails any watched test. At the end it
lists what could not be checked, and the ignores that matched nothing.
"""

import io
from collections.abc import Generator, Iterator
from dataclasses import astuple, replace
from typing import Any

import pytest

from gradwatch.api import Watch
from gradwatch.model.errors import UsageError
from gradwatch.report.report import Report
from gradwatch.report.streams import render
from gradwatch.report.wording import matched_nothing, printable
from gradwatch.run import baseline
from gradwatch.run.ignoring import labels
from gradwatch.run.settings import Settings, resolve
from gradwatch.run.watcher import Watcher


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gradwatch").addoption
    add("--gradwatch", action="store_true", help="watch every test's gradients, and fail it on an error or a warning")
    add("--gradwatch-experiments", action="store_true", help="as --gradwatch, and run the experiments of `check` too")
    add("--gradwatch-baseline", metavar="FILE", help="drop the findings that this file accepts")
    add("--gradwatch-write-baseline", metavar="FILE", help="accept the watched tests' findings, by writing a baseline")


def pytest_configure(config: pytest.Config) -> None:
    """Register the marker, and refuse bad settings before any test runs."""
    config.addinivalue_line("markers", "gradwatch(ignore=[]): fail this test on a gradient error or warning")
    config.pluginmanager.register(_Totals(config), "gradwatch-totals")
    if _watches_all(config) or config.getoption("gradwatch_baseline"):
        try:
            _resolve(config)
        except UsageError as error:
            raise pytest.UsageError(f"gradwatch: {error}") from None


@pytest.fixture(name="gradwatch")
def running_watch(request: pytest.FixtureRequest) -> Iterator[Watch]:
    """Yield the running watch. Its `report` is for the test to assert on: findings do not fail a test that asks
    for it."""
    with Watch(_settings(request.node), None) as watch:
        yield watch


# In the older style of wrapper, so that a pytest too old for the newer one can still start.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    """Watch the test if that is asked for, and fail it on a finding unless it has failed by itself."""
    fixture = getattr(item, "funcargs", {}).get("gradwatch")
    if isinstance(fixture, Watch):
        settings = _settings(item)
        outcome = yield
        report = replace(fixture.report, findings=[])  # the test asserts on the findings itself
        problems = []
    elif _watches_all(item.config) or item.get_closest_marker("gradwatch"):
        settings = _settings(item)
        watcher = Watcher(settings)
        watcher.start()
        outcome = yield
        _, error, _ = outcome.excinfo or (None, None, None)
        report = watcher.stop(error, cut_short=error is not None)
        is_writing_baseline = item.config.getoption("gradwatch_write_baseline")
        problems = [
            f"{finding.severity}[{finding.rule}]"
            for finding in report.findings
            if finding.severity != "note" and not is_writing_baseline
        ]
    else:
        yield
        return
    if report.failed:
        problems.append("the watch failed")
    vars(item)["gradwatch_summary"] = _summary(report, settings)
    report = replace(report, unmatched=())  # an ignore that matched nothing here may match in another test
    # A unittest case keeps its failure for later instead of raising it.
    if outcome.excinfo or getattr(item, "_excinfo", None):
        if report.findings:
            item.add_report_section("call", "gradwatch", render(report, io.StringIO()))
    elif problems:
        headline = f"gradwatch: {problems[0]}" + (f" and {len(problems) - 1} more" if len(problems) > 1 else "")
        outcome.force_exception(pytest.fail.Exception(f"{headline}\n{render(report, io.StringIO())}", pytrace=False))


def _summary(report: Report, settings: Settings) -> dict[str, Any]:
    """Return what `_Totals` needs to know of one test, in types that pytest-xdist can send between processes."""
    return {
        "unchecked": report.unchecked,  # a sentence for each thing that could not be checked
        "ignores": settings.ignore,
        "matched": sorted(set(labels(settings)).difference(report.unmatched)),  # ignores and baseline entries in use
        "found": [astuple(entry) for entry in baseline.entries(report.findings)],
    }


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Attach our summary to the test's result, so that it reaches the first process under pytest-xdist."""
    outcome = yield
    if summary := vars(item).pop("gradwatch_summary", None):
        outcome.get_result().gradwatch = summary


class _Totals:
    """The summaries of all watched tests are gathered here, for the baseline and the session's last lines."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._summaries: dict[str, dict[str, Any]] = {}
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if summary := getattr(report, "gradwatch", None):
            self._summaries[report.nodeid] = summary

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Write the baseline if one is asked for, and find the ignore entries that no test needed."""
        if hasattr(self._config, "workerinput"):  # a worker of pytest-xdist has seen only some of the tests
            return
        try:
            if path := _path(self._config, "gradwatch_write_baseline"):
                if session.exitstatus or not self._summaries:
                    raise UsageError(f"{path} was not written, because the tests failed or none was watched")
                baseline.write(path, (baseline.Accepted(*entry) for entry in self._all("found")))
                self._lines.append(f"wrote {path}")
            if self._summaries:
                settings = _resolve(self._config)
                if settings.unread_file_warning:
                    self._lines.append(settings.unread_file_warning)
                entries = dict.fromkeys([*self._all("ignores"), *labels(settings)])
                if unmatched := sorted(entries.keys() - self._all("matched")):
                    self._lines.append(f"ignores: {matched_nothing(unmatched)}")
        except UsageError as error:
            self._lines.append(str(error))
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        """List what went unchecked, which a passing test would not show."""
        tests: dict[str, list[str]] = {}
        for test, summary in self._summaries.items():
            for sentence in summary["unchecked"]:
                tests.setdefault(sentence, []).append(test)
        if tests:
            terminalreporter.section("gradwatch: unchecked", yellow=True)
        for sentence, (first, *others) in tests.items():
            terminalreporter.line(first + (f" and {len(others)} more" if others else "") + f": {printable(sentence)}")
        for line in self._lines:
            terminalreporter.line(f"gradwatch: {printable(line)}")

    def _all(self, key: str) -> list[Any]:
        return [member for summary in self._summaries.values() for member in summary[key]]


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Refuse a bad marker before the test starts."""
    if item.get_closest_marker("gradwatch"):
        _settings(item)


def _settings(item: pytest.Item) -> Settings:
    """Return the project's settings, plus what the markers of the test, its class and its module ignore."""
    ignore: list[Any] = []
    try:
        for marker in item.iter_markers("gradwatch"):
            if marker.args or marker.kwargs.keys() - {"ignore"}:
                raise UsageError("the marker takes only `ignore=`, as in gradwatch(ignore=['missing-grad'])")
            rules = marker.kwargs.get("ignore") or ()
            ignore += rules if isinstance(rules, list | tuple | set) else [rules]
        return replace(_resolve(item.config, ignore), quiet=True)
    except UsageError as error:
        raise pytest.fail.Exception(f"gradwatch: {error}", pytrace=False) from None


def _resolve(config: pytest.Config, ignore: list[Any] | None = None) -> Settings:
    """Return the project's settings with pytest's flags laid over them."""
    return resolve(
        folder=config.rootpath,
        ignore=ignore,
        baseline=_path(config, "gradwatch_baseline"),
        experiments=config.getoption("gradwatch_experiments") or None,
        is_writing_baseline=bool(config.getoption("gradwatch_write_baseline")),
    )


def _watches_all(config: pytest.Config) -> bool:
    return bool(config.getoption("gradwatch") or config.getoption("gradwatch_experiments"))


def _path(config: pytest.Config, option: str) -> str | None:
    """Return the option's file relative to the folder where pytest was started, since a test may change the working
    folder."""
    path = config.getoption(option)
    return str(config.invocation_params.dir / path) if path else None
