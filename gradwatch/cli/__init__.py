"""This package is the `gradwatch` command. `main` parses the command line, and calls the subcommand's module.

That module is imported only when it is chosen, so that `--help` and `show` stay quick. `main` also turns bad input into
one line and status 2, and restarts Python where `--seed` needs another hash seed.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from gradwatch.cli.arguments import parse
from gradwatch.dry import following
from gradwatch.model.errors import UsageError
from gradwatch.report.streams import print_message

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. `run` takes over the process, as `python` would.

    Without `argv`, this process is the command itself, and only then may it be restarted for `--seed`.
    """
    try:
        following.cancel_inherited_watch()  # under another `gradwatch run`, this process would be watched twice
        arguments = parse(list(sys.argv[1:] if argv is None else argv))
        if argv is None and getattr(arguments, "seed", None) is not None:
            import_module("gradwatch.run.seeding").restart_with_hash_seed(arguments.seed)
        command = import_module(f"gradwatch.cli.{arguments.command}")
        is_stdout_the_programs = arguments.command in ("run", "check")
        with nullcontext() if is_stdout_the_programs else _checked_stdout():
            return int(command.main(arguments))
    except BrokenPipeError:  # `gradwatch show ... | head`
        return 1
    except (UsageError, OSError, MemoryError) as error:
        problem = "out of memory" if isinstance(error, MemoryError) else str(error)
    print_message(problem)  # out here, the failed work's memory is free again
    return BAD_INPUT


@contextmanager
def _checked_stdout() -> Iterator[None]:
    """Print through a buffer of our own, so that a failed write raises here and leaves nothing to retry at exit.

    Under `python -u`, the interpreter's own stdout would drop the rest of a partial write in silence.
    """
    stdout = sys.__stdout__
    if stdout is None or stdout is not sys.stdout:
        yield
    else:
        stdout.flush()
        with open(stdout.fileno(), "w", encoding=stdout.encoding, closefd=False) as ours, redirect_stdout(ours):
            yield
