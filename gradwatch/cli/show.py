"""`gradwatch show`: print saved reports, merged."""

import argparse
import os

from gradwatch.cli.diff import print_diff
from gradwatch.cli.outputs import Outputs
from gradwatch.fixes.patch import Patch
from gradwatch.model.errors import UsageError
from gradwatch.report.merge import merge_files
from gradwatch.report.wording import by_severity


def main(arguments: argparse.Namespace) -> int:
    paths = list({os.path.realpath(path): path for path in arguments.reports}.values())
    outputs = Outputs.from_flags(arguments, keep=paths)
    report = merge_files(paths)
    failures = outputs.write(report)
    if arguments.diff:
        print_diff(Patch(by_severity(report.findings), under=os.getcwd()), report)
    else:
        report.print(tensors=arguments.tensors, parameters=arguments.parameters)
    if failures:
        raise UsageError("; ".join(failures))
    return outputs.conclude(report, arguments.fail_on)
