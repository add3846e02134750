import functools
import itertools
import os
import shutil
import sys
import textwrap

import programs
import pytest

os.environ["GRADWATCH_TESTING"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
PROGRAMS = {"chromium": ("chromium", "chromium-browser", "google-chrome"), "firefox": ("firefox", "firefox-esr")}


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        help="cpu, cuda, mps or xpu; or sim, for the simulated accelerator",
    )
    parser.addoption("--engine", default="chromium", choices=PROGRAMS, help="the browser for the tests of the pages")


def pytest_configure(config):
    if config.getoption("--device") == "sim":  # a device cannot be taken out of a process again
        from simdevice import simdevice

        simdevice.install()
        simdevice.make_default()


@pytest.fixture(autouse=True)
def device(request):
    name = request.config.getoption("--device")
    if name in ("cpu", "sim"):
        yield name
        return
    import torch

    with torch.device(name):
        yield name


@pytest.fixture(autouse=True)
def without_compiled_code():
    """Once a process has compiled something, records leave out the outputs of modules."""
    yield
    if (private := sys.modules.get("gradwatch.observe.private")) and private.has_compiled():
        sys.modules["torch"].compiler.reset()


@pytest.fixture
def on_host(device):
    """Skip a test that needs the CPU, or evidence that is gone by the time that a value comes from a device."""
    if device != "cpu":
        pytest.skip("needs the CPU")


@pytest.fixture
def run(tmp_path):
    """Runs a program's text under a watch, in this process."""
    numbers = itertools.count()

    def run_text(*parts, **options):
        path = tmp_path / f"program{next(numbers)}.py"
        path.write_text("\n".join(textwrap.dedent(part) for part in parts), encoding="utf-8")
        return programs.run(path, **options)

    return run_text


@pytest.fixture(scope="module")
def new_tab(request):
    """Takes the options of Playwright's `new_page`."""
    playwright = pytest.importorskip("playwright.sync_api")
    engine = request.config.getoption("--engine")
    path = next(filter(None, map(shutil.which, PROGRAMS[engine])), None)
    if path is None:
        pytest.skip(f"needs {engine} on PATH")

    @functools.cache
    def browser(theme):
        if engine == "chromium":
            return driver.chromium.launch(executable_path=path)
        preferences = {
            "layout.css.prefers-color-scheme.content-override": ["dark", "light"].index(theme),
            "browser.sessionhistory.max_total_viewers": 0,  # Playwright waits for ever on a page that Back finds cached
        }
        return driver.firefox.launch(channel="moz-firefox", executable_path=path, firefox_user_prefs=preferences)

    def open_tab(color_scheme="light", **options):
        try:  # Firefox takes its theme when it starts
            return browser(engine == "firefox" and color_scheme).new_page(color_scheme=color_scheme, **options)
        except playwright.Error as error:
            if "unknown command" in error.message:
                pytest.skip(f"this Playwright needs a newer {engine}")
            raise

    with playwright.sync_playwright() as driver:
        yield open_tab


@pytest.fixture(params=[("light", 1280), ("dark", 1280), ("light", 390), ("dark", 390)], ids="{0[0]}-{0[1]}".format)
def see(request, visit):
    """`visit`, in both themes and at both widths."""
    theme, width = request.param
    return functools.partial(visit, color_scheme=theme, viewport={"width": width, "height": 740})


@pytest.fixture
def visit(new_tab, tmp_path):
    """Opens a page, and afterwards checks that it raised no dialog, logged no error and asked for no other file."""
    trouble, tabs = [], []

    def open_tab(text, **options):
        path = tmp_path / "report.html"
        path.write_text(text, encoding="utf-8")
        tab = new_tab(offline=True, **options)
        tabs.append(tab)
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.on("pageerror", lambda error: trouble.append(error))
        tab.on("console", lambda message: trouble.append(message.text))
        tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        tab.goto(path.as_uri())
        return tab

    yield open_tab
    for tab in tabs:
        tab.close()
    assert trouble == []
