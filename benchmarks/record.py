"""Times plain and recorded training steps in turns, and then the comparison of two long records."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import torch
from workloads import WORKLOADS

import gradwatch
from gradwatch.records.reader import RecordFile
from gradwatch.records.writer import Writer, files_in

UPDATES = 1000


def timed(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def lengthen(source, folder):
    """A record of `UPDATES` updates, made of this one's real frames over and over, since training takes too long.

    The comparison judges each as it would in a long run: both runs' weights jump back alike at each repeat.
    """
    steps = [source.step(position) for position in source.passes + source.updates]
    writer = Writer(folder, source.header)
    for step in steps:
        writer.append(step)
    for index in range(UPDATES - len(source.updates)):
        step = steps[len(source.passes) + index % len(source.updates)]
        writer.append(msgspec.structs.replace(step, new_tensors=[], new_modules=[], new_lines=[]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="distilgpt2", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each kind in a round")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    plan = WORKLOADS[options.workload]
    step, _model, _optimizer = plan.build()
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        plain, ratios = [], []
        with gradwatch.watch(quiet=True, record=short):
            for _ in range(plan.warm_up):
                step()
            for _ in range(options.rounds):
                start = time.process_time()
                with gradwatch.paused():  # it takes every hook off, and its own cost counts as the record's
                    plain.append(sum(timed(step) for _ in range(options.steps)))
                for _ in range(options.steps):
                    step()
                ratios.append((time.process_time() - start - plain[-1]) / plain[-1])
        source = RecordFile(files_in(Path(short))[0])
        size = (source.updates[-1] - source.updates[1]) / (len(source.updates) - 2)
        lengthen(source, long)
        start = time.perf_counter()
        command = [sys.executable, "-m", "gradwatch", "compare", long, long, "--json", os.path.join(short, "out.json")]
        verdict = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[0]
        seconds = time.perf_counter() - start
    print(f"plain step       {1000 * statistics.median(plain) / options.steps:,.1f} ms")
    print(f"recorded step    {statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})")
    print(f"record           {size / 1000:,.1f} kB for each update")
    print(f"comparison       {seconds:.1f} s for {UPDATES:,} updates: {verdict}")


if __name__ == "__main__":
    main()
