"""Times plain and watched training steps, interleaved in one run, and prints the ratios.

Each variant has a process of its own, since a watch patches the whole process. They are forked from one that has built
the workload, so they start with the same memory layout, and they share one core in slices so short that all meet the
same noise: short steps take turns in blocks, and long ones run at once, for the scheduler to interleave. A second plain
process shows how much noise is left.
"""

import argparse
import gc
import importlib.util
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gradwatch

RIVALS = {"thorough": "gradwatch", "detect_anomaly": "torch", "torcheck": "torcheck", "torch-audit": "torch_audit"}
FIRST_STEPS = 20
# By default glibc hands a step's activations back to the system, or not, as the heap happens to lie. Any import can
# change that, and the page faults move a convnet's time by up to a tenth, either way.
KEEP_MEMORY = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"
FORMATS = {
    "plain step": "{:,.2f} ms",
    "whole run": "{:.3f}",
    "steady step": "{:.3f}",
    "added": "{:+,.1f} µs",
    "noise": "{:.3f}",
    "first 20 steps": "{:+.2f} s",
    "peak memory": "{:.3f}",
}


def set_up(variant, model, optimizer):
    """Gives something that must be kept alive."""
    import torch

    if variant in ("gradwatch", "thorough"):
        return gradwatch.watch(quiet=True, thorough=variant == "thorough").__enter__()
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


def serve(connection, variant, step, model, optimizer):
    for _ in range(3):  # the steps and the collection take this process's own copy of the pages that they write
        step()
    gc.collect()
    start = time.process_time()
    tool = set_up(variant, model, optimizer)
    connection.send(time.process_time() - start)
    while steps := connection.recv():
        start = time.process_time()
        for _ in range(steps):
            step()
        connection.send(time.process_time() - start)
    if variant == "gradwatch" and (tool.report.failed or not tool.report.updates):
        raise RuntimeError(f"the watch saw no training: {tool.report.unchecked}")
    connection.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def race(variants, built, phases, at_once):
    """For each variant: its seconds to start, its seconds in each phase of (steps, blocks), and its peak memory."""
    context, connections = multiprocessing.get_context("fork"), {}
    for variant in variants:
        connections[variant], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, variant, *built), daemon=True).start()
        theirs.close()

    def ask(steps):
        for connection in connections.values():
            connection.send(steps)
            if not at_once:
                connection.poll(None)
        return [connection.recv() for connection in connections.values()]

    try:
        columns = [[connection.recv() for connection in connections.values()]]
        columns += [list(map(sum, zip(*(ask(steps) for _ in range(blocks))))) for steps, blocks in phases]
        return list(zip(*columns, ask(0)))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
            child.join()


def measure(workload, rivals):
    """One round, in a fresh process: the figures of the table's columns."""
    import torch
    from workloads import WORKLOADS

    plan = WORKLOADS[workload]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    built = plan.build()
    phases = [(1, FIRST_STEPS), (plan.warm_up - FIRST_STEPS, 1), (plan.block, plan.blocks)]
    one, again, watched = race(("plain", "plain again", "gradwatch"), built, phases, plan.at_once)
    plain, steps = [statistics.mean(pair) for pair in zip(one, again)], plan.block * plan.blocks
    (_, plain_first, _, plain_time, plain_memory), (start, first, _, seconds, memory) = plain, watched
    figures = {
        "plain step": plain_time / steps * 1e3,
        "whole run": sum(watched[:-1]) / sum(plain[:-1]),
        "steady step": seconds / plain_time,
        "added": (seconds - plain_time) / steps * 1e6,
        "noise": again[3] / one[3],
        "first 20 steps": start + first - plain_first,
        "peak memory": memory / plain_memory,
    }
    for rival in rivals if built[1] else [rival for rival in rivals if rival in ("thorough", "detect_anomaly")]:
        try:
            phases = [(1, 1), (plan.block, max(plan.blocks // 20, 1))]
            without, within = race(("plain", rival), built, phases, plan.at_once)
        except EOFError:  # torcheck cannot handle a model that returns no tensor
            continue
        figures[rival] = within[2] / without[2]
    return figures


def row(workload, plan, rivals):
    """Each column's median over the rounds."""
    os.environ["GLIBC_TUNABLES"] = KEEP_MEMORY if plan.keeps_memory else ""
    results = []
    for _ in range(plan.rounds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, workload, rivals).result())
    formats = FORMATS | dict.fromkeys(rivals, "{:.2f}")
    return [
        form.format(statistics.median(result[column] for result in results)) if column in results[0] else "n/a"
        for column, form in formats.items()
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
    from workloads import SLOW, WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--alone", action="store_true", help="leave the other tools out")
    parser.add_argument("--quick", action="store_true", help="one round, and the slowest workloads only if named")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rivals = [] if args.alone else [rival for rival, module in RIVALS.items() if importlib.util.find_spec(module)]
    header = ["workload", *FORMATS, *rivals]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for workload in args.workloads or [name for name in WORKLOADS if not (args.quick and name in SLOW)]:
        plan = WORKLOADS[workload]._replace(rounds=1) if args.quick else WORKLOADS[workload]
        print("|", " | ".join([workload, *row(workload, plan, rivals)]), "|", flush=True)
    if not args.workloads:
        command_line_times()


if __name__ == "__main__":
    main()
