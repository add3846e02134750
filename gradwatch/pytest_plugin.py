"""The pytest plugin. pytest loads it everywhere, so it does nothing until a flag, a marker or a fixture asks."""

from __future__ import annotations

import io
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import pytest

import gradwatch
from gradwatch.model.errors import UsageError
from gradwatch.report.model import Report
from gradwatch.run.settings import Settings, resolve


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
def running_watch(request: pytest.FixtureRequest) -> Iterator[Any]:
    """The running watch. Its `report` is for the test to assert on: findings do not fail a test that asks for it."""
    settings = _settings(request.node)
    with gradwatch.watch(quiet=True, ignore=list(settings.ignore)) as watch:
        yield watch


# In the older style of wrapper, so that a pytest too old for the newer one can still start.
@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    is_asked = item.config.getoption("gradwatch") or item.get_closest_marker("gradwatch")
    if not is_asked or "gradwatch" in getattr(item, "fixturenames", ()):
        yield
        return
    from gradwatch.run.watcher import Watcher

    watcher = Watcher(_settings(item))
    watcher.start()
    outcome = yield
    error = outcome.excinfo[1] if outcome.excinfo else None
    report = watcher.stop(error, cut_short=error is not None)
    faults = [finding for finding in report.findings if finding.severity != "note"]
    # A unittest case keeps its failure for later instead of raising it.
    if error is not None or getattr(item, "_excinfo", None):
        if report.findings:
            item.add_report_section("call", "gradwatch", _text(report))
    elif faults:
        headline = f"gradwatch: {faults[0].severity}[{faults[0].rule}]"
        if len(faults) > 1:
            headline += f" and {len(faults) - 1} more"
        outcome.force_exception(pytest.fail.Exception(f"{headline}\n{_text(report)}", pytrace=False))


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


def _text(report: Report) -> str:
    buffer = io.StringIO()
    report.print(file=buffer)
    return buffer.getvalue()
