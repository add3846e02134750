"""Runs a program plainly and as a dry run, in folders that start alike."""

import difflib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

# The runner forks only in the command itself, which it knows by its name.
DRIVER = """\
import sys
from gradwatch.cli.dry_run import DryRun
with DryRun() as dry_run:
    status = dry_run.run(["run", "--quiet", "train.py"], exempt=sys.argv[1:])
    dry_run.print_held_back()
print("status", status)
"""
FILES = {"old.txt": "old\n", "other.txt": "other\n", "data/a.txt": "a\n", "data/deep/b.txt": "b\n"}


def prepare(folder, text):
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in {**FILES, "train.py": textwrap.dedent(text)}.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content)
    Path(folder, "link.txt").symlink_to("old.txt")
    Path(folder, "linked").symlink_to("data")


def snapshot(folder):
    found = {}
    for path in Path(folder).rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and (path.read_bytes(), status.st_mtime_ns)
        found[str(path.relative_to(folder))] = status.st_mode, status.st_ino, content
    return found


def start(folder, *exempt, forks=True, flags=(), env=None, **options):
    """Its temporary folder is `temporary`, beside the working folder."""
    temporary = folder.with_name("temporary")
    temporary.mkdir(exist_ok=True)
    driver = folder.with_name("gradwatch" if forks else "other")
    driver.write_text(DRIVER)
    command = [sys.executable, *flags, driver, *exempt]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen(command, cwd=folder, env={**os.environ, "TMPDIR": str(temporary), **(env or {})}, **options)


def dry(folder, *exempt, **options):
    with start(folder, *exempt, **options) as process:
        return process.communicate(timeout=300)


def same_as_plain(folder, text, *, status=0, **options):
    """Assert that the program cannot tell a dry run from a plain one, and that it leaves no trace. Returns stderr."""
    prepare(folder, text)
    plain = subprocess.run([sys.executable, "train.py"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert plain.returncode == status, plain.stderr
    prepare(folder, text)
    before = snapshot(folder)
    out, err = dry(folder, **options)
    differences = difflib.unified_diff(f"{plain.stdout}status {status}\n".splitlines(), out.splitlines())
    assert out == f"{plain.stdout}status {status}\n", "\n".join([*differences, err])
    assert snapshot(folder) == before, err
    assert not list(folder.with_name("temporary").glob("gradwatch-*"))
    return err
