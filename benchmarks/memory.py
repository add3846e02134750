"""How much a watched process grows from step 10,000 to step 200,000, beyond what the plain one does. Linux only."""

import argparse
import contextlib
import multiprocessing
import resource
from pathlib import Path

KINDS = ("repeated", "new-leaf", "new-optimizer", "same-finding")


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def growth(kind, is_watched, steps):
    import torch

    import gradwatch

    torch.set_num_threads(1)
    w = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1e-12 if kind == "same-finding" else 1e-5)
    with gradwatch.watch(quiet=True) if is_watched else contextlib.nullcontext():
        for step in range(1, steps + 1):
            if kind == "new-optimizer":
                optimizer = torch.optim.SGD([w], lr=1e-5)
            if kind != "same-finding":
                w.grad = None
            w.square().sum().backward()
            if kind == "new-leaf":
                w = (w - 1e-5 * w.grad).detach().requires_grad_()
            else:
                optimizer.step()
            if step == 10_000:
                start = resident()
        return resident() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    steps = parser.parse_args().steps
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in KINDS:
            plain, watched = (pool.apply(growth, (kind, is_watched, steps)) for is_watched in (False, True))
            print(f"{kind}: {(watched - plain) / 1e6:+.2f} MB", flush=True)
