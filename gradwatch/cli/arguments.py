"""This module defines the command line of `gradwatch`: its subcommands, their flags and their help texts.

`cli/__init__.py` calls `parse`, and gives the result to the subcommand's module. A flag such as `--strict` is `None`
and not false when it is absent, so that the user's configuration can still set it.
"""

import argparse
import re
from typing import NoReturn, TypeAlias

from gradwatch import __version__
from gradwatch.model.errors import UsageError
from gradwatch.report.wording import SEVERITIES

CHECK_STEPS = 50
_LARGEST_SEED = 2**32 - 1  # NumPy takes none larger
_Commands: TypeAlias = "argparse._SubParsersAction[_Parser]"


class _Parser(argparse.ArgumentParser):
    """This parser raises `UsageError` where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def parse(words: list[str]) -> argparse.Namespace:
    """Parse the words after `gradwatch`, or raise `UsageError`. The result's `words` are those after the subcommand."""
    words = _with_local_rank_for_script(words)
    arguments = _parser().parse_args(words)
    arguments.words = words[1:]
    if arguments.command == "compare" and arguments.rev is None:
        _parse_records(arguments)
    return arguments


def _with_local_rank_for_script(words: list[str]) -> list[str]:
    """Move a leading `--local_rank=N` to just after the script. DeepSpeed's launcher puts it before all else."""
    if not words or not re.fullmatch(r"--local[-_]rank=\d+", words[0]):
        return words
    local_rank, *others = words
    program = getattr(_parser().parse_args(others), "program", [])
    if not program:
        return others
    script_at = len(others) - len(program)
    if program[0] == "--":
        script_at += 1
    return [*others[: script_at + 1], local_rank, *others[script_at + 1 :]]


def _parser() -> argparse.ArgumentParser:
    """Build the parser of the whole command, with a subparser for each subcommand."""
    parser = _Parser(prog="gradwatch", description="Find stale, lost and corrupt gradients in PyTorch programs.")
    parser.add_argument("--version", action="version", version=f"gradwatch {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    _add_run_command(commands)
    _add_check_command(commands)
    _add_show_command(commands)
    _add_fix_command(commands)
    _add_compare_command(commands)
    _add_explain_command(commands)
    return parser


def _add_run_command(commands: _Commands) -> None:
    run = commands.add_parser(
        "run",
        help="run a script and watch its gradients",
        description="Run a script as `python` would, or a command such as `torchrun`, and report on the gradients of "
        "every process that trains, on stderr.",
        usage="%(prog)s [options] (script.py | -m module | command) [args]",
        allow_abbrev=False,
    )
    _add_run_arguments(run)
    run.set_defaults(experiments=None, handover=None, second_run=0)


def _add_check_command(commands: _Commands) -> None:
    check = commands.add_parser(
        "check",
        help="test a script before a long run: every check, and experiments on its first passes",
        description=f"Run a script as `run --thorough` does, for {CHECK_STEPS} updates unless --steps says otherwise, "
        "and test its first passes for leaked labels, mixed or unused samples and wrong custom backwards. "
        "It is a dry run, so the files that the script writes are not kept.",
        usage="%(prog)s [options] (script.py | -m module | command) [args]",
        allow_abbrev=False,
    )
    _add_run_arguments(check)
    # `check` passes these two to the child processes that run the script. One is the folder for the child's report,
    # and the other counts the `backward()` lines whose experiments a second run has to make.
    check.add_argument("--handover", help=argparse.SUPPRESS)
    check.add_argument("--second-run", type=int, default=0, help=argparse.SUPPRESS)
    check.set_defaults(steps=CHECK_STEPS, thorough=True, experiments=True)


def _add_show_command(commands: _Commands) -> None:
    show = commands.add_parser(
        "show",
        help="print a saved report, or merge several",
        description="Print a saved report. Several, such as one for each rank, are merged.",
        allow_abbrev=False,
    )
    show.add_argument("reports", nargs="+", metavar="REPORT.json")
    _add_report_arguments(show)
    show.add_argument("--diff", action="store_true", help="print only the patch, as a diff for `git apply`")


def _add_fix_command(commands: _Commands) -> None:
    fix = commands.add_parser(
        "fix",
        help="patch a script's findings, and check the patch by running the script twice",
        description="Run a script, patch its findings, and run it again to check the patch. The script runs twice, "
        "and what it writes to files is held back. The diff goes to stdout.",
        usage="%(prog)s [--steps N] [--thorough] [--write] (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    _add_program_arguments(fix)
    _add_thorough_argument(fix)
    fix.add_argument("--write", action="store_true", help="apply the patch to your files, if it passes")


def _add_compare_command(commands: _Commands) -> None:
    compare = commands.add_parser(
        "compare",
        help="say where two runs part",
        description="Compare two records made by `run --record`, and name the first difference. With --rev, record "
        "the script at that commit and in the working tree first. The status is 0 for the same, 3 for different, "
        "and 4 where no difference was found but not all could be judged.",
        usage="%(prog)s [--json OUT] [--html OUT] A B\n"
        "       %(prog)s --rev COMMIT [--bisect] [--steps N] [--seed N] [--json OUT] [--html OUT]\n"
        "                         (script.py | -m module) [args]",
        allow_abbrev=False,
    )
    compare.add_argument("--json", metavar="OUT", help="write the comparison as JSON")
    compare.add_argument("--html", metavar="OUT", help="write the comparison as a page for a browser")
    compare.add_argument("--rev", metavar="COMMIT", help="compare this commit's files with the working tree's")
    compare.add_argument(
        "--bisect", action="store_true", help="with --rev, find the commit and the hunks that make the runs part"
    )
    _add_seed_argument(compare)
    _add_program_arguments(compare)


def _add_explain_command(commands: _Commands) -> None:
    explain = commands.add_parser(
        "explain",
        help="say what a rule means",
        description="Say what a rule means, with a wrong and a right example. With no rule, list them all.",
    )
    explain.add_argument("rule", nargs="?", metavar="RULE")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `run` and `check` share."""
    _add_program_arguments(parser)
    _add_thorough_argument(parser)
    _add_seed_argument(parser)
    _add_report_arguments(parser)
    parser.add_argument("--record", metavar="DIR", help="keep a small sketch of every update, for `gradwatch compare`")
    parser.add_argument("--ignore", action="append", metavar="RULE[:GLOB]", help="drop a rule; may be repeated")
    parser.add_argument("--baseline", metavar="FILE", help="drop the findings that this file accepts")
    parser.add_argument("--tensorboard", metavar="DIR", help="log the sizes of gradients and updates for TensorBoard")
    parser.add_argument("--strict", action="store_true", default=None, help="raise GradientError at the first error")
    parser.add_argument("--pdb", action="store_true", help="open the debugger at the first error or incident")
    parser.add_argument("--capture", metavar="DIR", help="save the first few incidents, so that they can be replayed")
    parser.add_argument("--quiet", action="store_true", default=None, help="print nothing")


def _add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("--steps", type=_positive, metavar="N", help="stop the script cleanly after N updates")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script.py [args]", help="what to run")


def _add_thorough_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--thorough", action="store_true", default=None, help="run every check on every step, which is slower"
    )


def _add_seed_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=_seed, metavar="N", help="seed Python, its hashes, NumPy and torch before the script starts"
    )


def _parse_records(arguments: argparse.Namespace) -> None:
    """Parse `compare A B` again, since the main parser has taken all from `A` on for a script and its arguments.

    The two paths are left in `arguments.records`.
    """
    parser = _Parser(prog="gradwatch compare", allow_abbrev=False, add_help=False)
    parser.add_argument("--json")
    parser.add_argument("--html")
    parser.add_argument("--bisect", action="store_true")
    parser.add_argument("records", nargs="*")
    if any(word.partition("=")[0] == "--rev" for word in arguments.program):
        parser.error("--rev goes before the script")
    parser.parse_intermixed_args(arguments.program, arguments)
    if arguments.bisect or arguments.steps or arguments.seed is not None or arguments.is_module:
        parser.error("--bisect, --steps, --seed and -m go with --rev")
    if len(arguments.records) != 2:
        parser.error("name two records, as in `gradwatch compare good bad`, or a commit with --rev")


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say what is made of a report, which `run`, `check` and `show` share."""
    parser.add_argument("--json", metavar="OUT", help="write the report as JSON")
    parser.add_argument("--html", metavar="OUT", help="write the report as one web page, with a timeline")
    parser.add_argument("--sarif", metavar="OUT", help="write the findings as SARIF 2.1.0")
    parser.add_argument("--write-baseline", metavar="FILE", help="accept all the findings, by writing a baseline")
    parser.add_argument("--tensors", action="store_true", help="also print the ledger")
    parser.add_argument("--parameters", action="store_true", help="also print what trained, as a module tree")
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        help="exit with 3 on a finding this severe or worse, and with 4 if the watch fails or sees no training",
    )


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) > _LARGEST_SEED:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {_LARGEST_SEED}")
    return int(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
