"""This module works out a watch's settings: the defaults, then the project's file, then flags and arguments.

The file is the nearest `pyproject.toml` or `setup.cfg` with a section for gradwatch. A mistake in it is a `UsageError`
that names the file, since a setting that is silently ignored would mislead.
"""

import configparser
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from gradwatch.model.errors import UsageError
from gradwatch.report.streams import print_message
from gradwatch.report.wording import SEVERITIES
from gradwatch.run import baseline
from gradwatch.run.baseline import Accepted
from gradwatch.run.catalog import RULES
from gradwatch.run.launcher import is_first_rank

_SWITCHES = ("strict", "quiet", "thorough", "experiments")
_KEYS = (*_SWITCHES, "ignore", "fail-on", "baseline")
# A comma inside brackets belongs to a tensor's name, as in `grid[0, 1]`.
_SEPARATOR = re.compile(r"\n|,(?![^\[\n]*\])")
# Any header that can only have been meant for gradwatch, rightly spelt or not.
_HEADER = re.compile(r"\s*(\[+\s*(?:tools?[\W_]*)?grad[-_ ]?watch(?:[.:]\w+)?\s*\]+)", re.IGNORECASE)
_MOST_KEY_PARTS = 32
"""`tomllib` takes time and memory in proportion to the square of the number of parts in a dotted key."""
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_LONG_KEY = re.compile(rf"(?:^|[{{,])[ \t\[]*(?:{_KEY_PART}[ \t]*\.[ \t]*){{{_MOST_KEY_PARTS}}}", re.MULTILINE)
_warned: set[str] = set()


@dataclass(frozen=True)
class Settings:
    """The settings tell how a watch behaves. Each entry of `ignore` is `rule` or `rule:glob`."""

    strict: bool = False
    """A finding of the severity "error" is raised in the program, as a `GradientError`."""
    quiet: bool = False
    ignore: tuple[str, ...] = ()
    fail_on: str | None = None
    """A finding of this severity or a worse one makes the command or the test fail."""
    thorough: bool = False
    """Every check runs on every step, even if that means waiting for the device."""
    experiments: bool = False
    """The experiments of `check` run on the first passes of each `backward()` line."""
    pdb: bool = False
    """The debugger opens at the first error or incident (a spike or NaN). Like `capture`, this is no key of a settings
    file or of `resolve`, whose callers set it afterwards."""
    capture: str | None = None
    """This is the absolute path of a folder in which to save the first few incidents."""
    baseline: str | None = None
    """This is the path of a file that lists the findings which the project has accepted for now."""
    accepted: frozenset[Accepted] = frozenset()
    """This holds the entries of the baseline file."""
    baseline_folder: str = field(default=".", compare=False)
    """This is where that file lies, and where the paths in its entries start."""
    unread_file_warning: str = field(default="", compare=False)
    """This is a warning for the user, if a `setup.cfg` has settings that a `pyproject.toml` beside it overrules."""

    def ignores(self, rule: str, tensor: str | None = None) -> bool:
        """Is `rule` dropped for this tensor? Without a tensor: is it dropped altogether?"""
        return any(entry_covers(entry, rule, tensor) for entry in self.ignore)


def entry_covers(entry: str, rule: str, tensor: str | None) -> bool:
    """Does this `rule` or `rule:glob` of an ignore list cover the tensor?"""
    name, _, glob = entry.partition(":")
    return name == rule and (not glob or (tensor is not None and bool(_pattern(glob).fullmatch(tensor))))


def resolve(*, folder: Path | None = None, is_writing_baseline: bool = False, **arguments: object) -> Settings:
    """Lay the arguments over the nearest settings file at or above `folder`, by default the working folder.

    `None` means "not given". Lists of ignored rules add up. Raise `UsageError` for a bad value in either layer.
    A run that writes a baseline has to see every finding, so it reads no baseline and is never strict.
    """
    values = {key: bool(value) if key in _SWITCHES else value for key, value in arguments.items() if value is not None}
    settings = _overlay(_from_nearest_file(folder), values, Path())
    if is_writing_baseline:
        return replace(settings, strict=False, baseline=None)
    if path := settings.baseline:
        return replace(settings, accepted=baseline.read(path), baseline_folder=baseline.folder_of(path))
    return settings


def warn_of_unread_file(settings: Settings) -> None:
    """Print the warning about an overruled settings file, once for the whole job."""
    warning = settings.unread_file_warning
    if warning and not settings.quiet and warning not in _warned:
        _warned.add(warning)
        if multiprocessing.parent_process() is None and is_first_rank():
            print_message(warning)


def check_rule(name: str) -> None:
    """Raise `UsageError`, with the nearest valid name, unless `name` is a rule."""
    if name not in RULES:
        raise _unknown("rule", name, RULES)


def _unknown(what: str, name: str, valid: Iterable[str]) -> UsageError:
    [nearest] = get_close_matches(name.lower(), list(valid), n=1, cutoff=0)
    return UsageError(f"unknown {what} {name!r}; did you mean {nearest!r}?")


@lru_cache(maxsize=256)
def _pattern(glob: str) -> re.Pattern[str]:
    """Compile a glob in which only `*` and `?` are special. `fnmatch` would read the `[0]` of `layers[0]` as a set."""
    return re.compile(re.escape(glob).replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)


def _overlay(settings: Settings, values: Mapping[str, object], folder: Path) -> Settings:
    """Check the values and lay them over the settings. A path among them is relative to `folder`."""
    changes: dict[str, Any] = {}
    for written, value in values.items():
        key = written.replace("_", "-")
        if key not in _KEYS:
            raise _unknown("setting", written, _KEYS)
        if key == "ignore":
            value = tuple(dict.fromkeys([*settings.ignore, *_entries(value)]))
        elif key == "fail-on":
            if value not in SEVERITIES:
                raise UsageError(f"{written} must be 'error', 'warning' or 'note', not {value!r}")
        elif key == "baseline":
            if not isinstance(value, str) or not value:
                raise UsageError(f"baseline must be a file's name, not {value!r}")
            value = str(folder / value)
        elif not isinstance(value, bool):
            raise UsageError(f"{written} must be true or false, not {value!r}")
        changes[key.replace("-", "_")] = value
    return replace(settings, **changes)


def _entries(value: object) -> list[str]:
    """Split and check the value of `ignore`, which is a string or a list of strings with commas between entries."""
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    entries = []
    for item in items:
        if not isinstance(item, str):
            raise UsageError(f"ignore takes rule names, such as ['stale-grad'], not {item!r}")
        for entry in filter(str.strip, _SEPARATOR.split(item)):
            rule, colon, glob = (part.strip() for part in entry.partition(":"))
            if any(word.partition(":")[0] in RULES for word in entry.split()[1:]):
                raise UsageError(f"{entry.strip()!r} names more than one rule; put a comma between rules")
            check_rule(rule)
            if colon and not glob:
                raise UsageError(f"no tensor after {rule + ':'!r}; add a pattern such as '*.bias', or drop the colon")
            entries.append(rule + colon + glob)
    return entries


def _from_nearest_file(folder: Path | None) -> Settings:
    """Return the settings of the first file at or above the folder that has any, or else the defaults."""
    try:
        start = (folder or Path()).absolute()
    except FileNotFoundError:  # the working folder was deleted
        return Settings()
    for parent in (start, *start.parents):
        for path in (parent / "pyproject.toml", parent / "setup.cfg"):
            try:
                if os.path.isfile(path) and (section := _section(path)) is not None:
                    return _overlay(Settings(unread_file_warning=_overruled_by(path)), section, parent)
            except RecursionError:
                raise UsageError(f"{path}: it nests too deeply to be read") from None
            except (OSError, ValueError) as error:
                raise UsageError(f"{path}: {' '.join(str(getattr(error, 'strerror', error)).split())}") from None
    return Settings()


def _overruled_by(path: Path) -> str:
    """Return a warning if a `setup.cfg` beside this settings file also has a section for gradwatch, or else ""."""
    other = path.with_name("setup.cfg")
    try:
        has_section = other != path and os.path.isfile(other) and _section(other) is not None
    except OSError:
        has_section = False
    except ValueError:  # it is meant for gradwatch, and its mistakes do not matter
        has_section = True
    return f"the settings in {path} apply, and those in {other.name} are not read" if has_section else ""


def _section(path: Path) -> Mapping[str, object] | None:
    """Return the file's settings, or `None` if it has none for gradwatch."""
    data = path.read_bytes()
    # The search sees through UTF-16 and misspellings such as "Grad-Watch", so that those get an error below.
    if b"gradwatch" not in data.lower().translate(None, b"\0-_ "):  # then its mistakes are no reason to stop a run
        return None
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise UsageError("it has NUL characters, as UTF-16 text does; save the file as UTF-8")
    if path.suffix == ".toml":
        wanted, parse = "[tool.gradwatch]", _parse_toml
    else:
        wanted, parse = "[gradwatch]", _parse_cfg
    headers = [match[1] for match in map(_HEADER.match, text.splitlines()) if match]
    misspelt = [header for header in headers if header.replace(" ", "") != wanted]
    section = None if misspelt else parse(text)
    if headers and section is None:
        raise UsageError(f"the section {(misspelt or headers)[0]} is not read; write {wanted} at the start of a line")
    return section


def _parse_toml(text: str) -> Mapping[str, object] | None:
    """Return the table `[tool.gradwatch]` of a `pyproject.toml`, or `None` if it has none."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if long_key := _LONG_KEY.search(text):
        line = text.count("\n", 0, long_key.start()) + 1
        raise UsageError(f"line {line} has a dotted key of more than {_MOST_KEY_PARTS} parts, which is the limit")
    tool = tomllib.loads(text).get("tool")
    section = tool.get("gradwatch") if isinstance(tool, dict) else None
    if not isinstance(section, dict | None):
        raise UsageError("tool.gradwatch must be a table, written [tool.gradwatch]")
    return section


def _parse_cfg(text: str) -> Mapping[str, object] | None:
    """Return the section `[gradwatch]` of a `setup.cfg`, with its switches as booleans, or `None` if it has none."""
    # With no default section, the keys under another tool's [DEFAULT] are not taken for ours.
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"), default_section="")
    try:
        parser.read_file(text.splitlines(), "setup.cfg")
    except configparser.Error as error:
        raise UsageError(str(error)) from None
    if not parser.has_section("gradwatch"):
        return None
    return {
        key: parser.BOOLEAN_STATES.get(value.lower(), value) if key in _SWITCHES else value
        for key, value in parser.items("gradwatch")
    }
