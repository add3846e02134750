"""The pytest plugin. pytest loads it everywhere, so it does nothing until a flag, a marker or a fixture asks."""

import io
import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import pytest

from gradwatch.api import Watch
from gradwatch.model.errors import UsageError
from gradwatch.report.streams import render
from gradwatch.report.wording import printable
from gradwatch.run.settings import Settings, resolve
from gradwatch.run.watcher import Watcher

_UNCHECKED = "gradwatch unchecked"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradwatch").addoption(
        "--gradwatch", action="store_true", help="watch every test's gradients, and fail it on an error or a warning"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradwatch(ignore=[]): fail this test on a gradient error or warning")
    if config.getoption("gradwatch"):
        try:
            resolve(folder=config.rootpath)
        except UsageError as error:
            raise pytest.UsageError(f"gradwatch: {error}") from None


@pytest.fixture(name="gradwatch")
def running_watch(request: pytest.FixtureRequest) -> Iterator[Watch]:
    """The running watch. Its `report` is for the test to assert on: findings do not fail a test that asks for it."""
    with Watch(_settings(request.node), None) as watch:
        yield watch


# In the older style of wrapper, so that a pytest too old for the newer one can still start.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    fixture = getattr(item, "funcargs", {}).get("gradwatch")
    if isinstance(fixture, Watch):
        outcome = yield
        report, problems = fixture.report, []
    elif item.config.getoption("gradwatch") or item.get_closest_marker("gradwatch"):
        watcher = Watcher(_settings(item))
        watcher.start()
        outcome = yield
        report = watcher.stop(outcome.excinfo and outcome.excinfo[1], cut_short=bool(outcome.excinfo))
        problems = [f"{f.severity}[{f.rule}]" for f in report.findings if f.severity != "note"]
    else:
        yield
        return
    problems += ["the watch failed"] * report.failed
    # A section reaches the first process under pytest-xdist.
    item.add_report_section("call", _UNCHECKED, "\n".join(map(printable, report.unchecked)))
    # A unittest case keeps its failure for later instead of raising it.
    if outcome.excinfo or getattr(item, "_excinfo", None):
        if report.findings and not fixture:
            item.add_report_section("call", "gradwatch", render(report, io.StringIO()))
    elif problems:
        headline = f"gradwatch: {problems[0]}" + f" and {len(problems) - 1} more" * (len(problems) > 1)
        outcome.force_exception(pytest.fail.Exception(f"{headline}\n{render(report, io.StringIO())}", pytrace=False))


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """List what went unchecked, which a passing test would not show."""
    tests: dict[str, list[str]] = {}
    for result in itertools.chain.from_iterable(terminalreporter.stats.values()):
        if getattr(result, "when", None) == "call":
            for sentence in dict(result.sections).get(f"Captured {_UNCHECKED} call", "").splitlines():
                tests.setdefault(sentence, []).append(result.nodeid)
    if tests:
        terminalreporter.section("gradwatch: unchecked", yellow=True)
    for sentence, (first, *others) in tests.items():
        terminalreporter.line(first + f" and {len(others)} more" * bool(others) + f": {sentence}")


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Refuse a bad marker before the test starts."""
    if item.get_closest_marker("gradwatch"):
        _settings(item)


def _settings(item: pytest.Item) -> Settings:
    """The project's settings, plus what the markers of the test, its class and its module ignore."""
    ignore: list[Any] = []
    try:
        for marker in item.iter_markers("gradwatch"):
            if marker.args or marker.kwargs.keys() - {"ignore"}:
                raise UsageError("the marker takes only `ignore=`, as in gradwatch(ignore=['missing-grad'])")
            given = marker.kwargs.get("ignore") or ()
            ignore += given if isinstance(given, list | tuple | set) else [given]
        return replace(resolve(ignore=ignore, folder=item.config.rootpath), quiet=True)
    except UsageError as error:
        raise pytest.fail.Exception(f"gradwatch: {error}", pytrace=False) from None
