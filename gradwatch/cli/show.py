"""This module implements `gradwatch show`, which merges saved reports and prints or converts the result.

With `--fail-on` and without `--write-baseline`, its status is 4 if one of the reports is incomplete or cannot be read,
whatever the findings. If none can be read, that is bad input. Otherwise `outputs.py` picks the status.
"""

import argparse
import os

from gradwatch.cli.diff import print_diff
from gradwatch.cli.outputs import WATCH_FAILED, Outputs
from gradwatch.fixes.patch import Patch
from gradwatch.model.errors import UsageError
from gradwatch.report.merge import merge_files
from gradwatch.report.report import Report
from gradwatch.report.streams import print_message
from gradwatch.report.wording import by_severity, relative


def main(arguments: argparse.Namespace) -> int:
    """Print the merged report or its patch, write the output files, and return the exit status."""
    paths = list({os.path.realpath(path): path for path in arguments.reports}.values())
    outputs = Outputs.from_flags(arguments, inputs=paths)
    scripts: list[str] = []

    def note_script(report: Report) -> Report:
        scripts.append(relative(report.script, report.root))
        return report

    report = merge_files(paths, note_script)
    has_unreadable = len(scripts) < len(paths)
    names = list(dict.fromkeys(filter(None, scripts)))
    if len(names) > 1:
        print_message(f"these reports are of different scripts, and are merged as one run: {', '.join(names)}")
    failures = outputs.write(report)
    if arguments.diff:
        print_diff(Patch(by_severity(report.findings), under=os.getcwd()), report)
    else:
        report.print(tensors=arguments.tensors, parameters=arguments.parameters)
    if failures:
        raise UsageError("; ".join(failures))
    if arguments.fail_on and outputs.baseline is None and (has_unreadable or not report.complete):
        return WATCH_FAILED
    return outputs.conclude(report, arguments.fail_on)
