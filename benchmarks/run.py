"""Times plain and watched training steps, interleaved in one run, and prints the ratios.

Each variant has a process of its own, since a watch patches the whole process. They share one core and take turns
in short blocks, so that all meet the same noise. A second plain process shows how much of it is left.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RIVALS = {"detect_anomaly": "torch", "torcheck": "torcheck", "torch-audit": "torch_audit"}
FIRST_STEPS = 20


def set_up(variant, model, optimizer):
    """Gives something that must be kept alive."""
    import torch

    if variant == "gradwatch":
        import gradwatch

        return gradwatch.watch(quiet=True).__enter__()
    if variant == "detect_anomaly":
        return torch.autograd.set_detect_anomaly(True)
    if variant == "torcheck":
        import torcheck

        torcheck.register(optimizer)
        return torcheck.add_module(model, check_nan=True, check_inf=True)
    if variant == "torch-audit":
        import torch_audit

        return torch_audit.autopatch(model, optimizer=optimizer)
    return None


def serve(connection, workload, variant):
    import torch
    from workloads import WORKLOADS

    torch.set_num_threads(1)
    torch.manual_seed(0)
    step, model, optimizer = WORKLOADS[workload][0]()
    start = time.process_time()
    tool = set_up(variant, model, optimizer)
    connection.send(time.process_time() - start)
    while steps := connection.recv():
        start = time.process_time()
        for _ in range(steps):
            step()
        connection.send(time.process_time() - start)
    if variant == "gradwatch" and (tool.report.findings or tool.report.unchecked or not tool.report.updates):
        raise RuntimeError(f"the watch of {workload} is not clean: {tool.report.findings} {tool.report.unchecked}")
    connection.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def take_turns(connections, steps, blocks):
    """Each variant's seconds in each block."""
    seconds = {variant: [] for variant in connections}
    order = list(connections)
    for _ in range(blocks):
        order = order[1:] + order[:1]
        for variant in order:
            connections[variant].send(steps)
            seconds[variant].append(connections[variant].recv())
    return seconds


def measure(workload, plan, rivals):
    _, warm_up, steps, blocks = plan
    context, connections = multiprocessing.get_context("spawn"), {}
    usable = [rival for rival in rivals if workload != "bare" or rival == "detect_anomaly"]
    for variant in ("plain", "plain again", "gradwatch", *usable):
        connections[variant], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, workload, variant), daemon=True).start()
        theirs.close()
    started = {variant: connection.recv() for variant, connection in connections.items()}
    ours = {variant: connections[variant] for variant in connections if variant not in rivals}
    first = take_turns(ours, 1, FIRST_STEPS)
    take_turns(ours, warm_up - FIRST_STEPS, 1)
    settled = take_turns(ours, steps, blocks)
    for rival in list(usable):
        try:
            take_turns({rival: connections[rival]}, 1, 1)
        except EOFError:  # torcheck cannot handle a model that returns no tensor
            usable.remove(rival)
            del connections[rival]
    theirs = take_turns({variant: connections[variant] for variant in ("plain", *usable)}, steps, max(blocks // 10, 3))
    for connection in connections.values():
        connection.send(0)
    memory = {variant: connection.recv() for variant, connection in connections.items()}

    plain = statistics.mean([sum(settled["plain"]), sum(settled["plain again"])])
    watched, count = sum(settled["gradwatch"]), steps * blocks
    extra = (
        sum(first["gradwatch"])
        + started["gradwatch"]
        - statistics.mean([sum(first["plain"]), sum(first["plain again"])])
    )
    return [
        workload,
        f"{plain / count * 1e3:.3g} ms",
        f"{watched / plain:.3f}",
        f"{(watched - plain) / count * 1e6:+,.0f} µs",
        f"{sum(settled['plain again']) / sum(settled['plain']):.3f}",
        f"{extra:+.2f} s",
        f"{memory['gradwatch'] / memory['plain']:.3f}",
        *(f"{sum(theirs[rival]) / sum(theirs['plain']):.2f}" if rival in theirs else "n/a" for rival in rivals),
    ]


def command_line_times():
    with tempfile.TemporaryDirectory() as folder:
        report, script = (
            Path(folder, "report.json"),
            Path(__file__).parent.parent / "examples" / "no_zero_grad.py",
        )
        command = [sys.executable, "-m", "gradwatch"]
        subprocess.run([*command, "run", "--json", report, script], capture_output=True, check=True)
        for arguments in (["--help"], ["show", report]):
            times = []
            for _ in range(9):
                start = time.perf_counter()
                subprocess.run([*command, *arguments], capture_output=True, check=True)
                times.append(time.perf_counter() - start)
            print(f"gradwatch {arguments[0]}: {statistics.median(times):.2f} s")


def main():
    from workloads import WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--alone", action="store_true", help="leave the other tools out")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rivals = [] if args.alone else [rival for rival, module in RIVALS.items() if importlib.util.find_spec(module)]
    header = ["workload", "plain step", "gradwatch", "added", "noise", "first 20 steps", "peak memory", *rivals]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for workload in args.workloads or WORKLOADS:
        print("|", " | ".join(measure(workload, WORKLOADS[workload], rivals)), "|", flush=True)
    if not args.workloads:
        command_line_times()


if __name__ == "__main__":
    main()
