"""What a program can find out about the things that are patched, and what it does to the stack of function modes."""

import inspect
import subprocess
import sys

import pytest
import torch
from programs import SGD

import gradwatch
from gradwatch.observe.patching import Patches

QUESTIONS = [inspect.signature, inspect.getfullargspec, inspect.getdoc, inspect.getsource, inspect.isfunction]
ATTRIBUTES = ["__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__annotations__"]


def test_every_patched_callable_answers_introspection_as_the_original_does(monkeypatch):
    wrapped, wrap = [], Patches.wrap
    monkeypatch.setattr(Patches, "wrap", lambda self, *args: wrapped.append(args[:2]) or wrap(self, *args))

    def answers():
        functions = [getattr(owner, name) for owner, name in wrapped]
        return [
            [*(ask(function) for ask in QUESTIONS), *(getattr(function, name) for name in ATTRIBUTES)]
            for function in functions
        ]

    with gradwatch.watch(quiet=True):
        watched = answers()
    assert len(watched) > 20 and watched == answers()


@pytest.mark.parametrize(
    "change",
    [
        'torch.set_default_device("cpu")',
        'torch.set_default_device("cpu" if step % 2 else None)',
        'with torch.device("cpu"): torch.ones(1)',
    ],
)
def test_the_default_device_can_change_while_a_forward_pass_is_followed(run, change):
    program = f"""
        model.spare = nn.Parameter(torch.ones(1))
        optimizer.add_param_group({{"params": [model.spare]}})
        try:
            for step in range(12):
                optimizer.zero_grad()
                {change}
                loss().backward()
                optimizer.step()
        finally:
            torch.set_default_device(None)
    """
    outcome = run(SGD, program)
    assert outcome.report.updates == 12 and not outcome.report.failed and not torch._C._len_torch_function_stack()


def test_our_own_tensors_do_not_follow_the_default_device(run, on_host):
    program = """
        with torch.device("meta"):
            for _ in range(3):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
    """
    assert {row.status for row in run(SGD, program).report.parameters} == {"trained"}


def test_a_long_chain_of_nodes_is_freed_without_overflowing_the_stack():
    program = """
import threading, torch, gradwatch
def train():
    w = torch.ones(1, requires_grad=True)
    with gradwatch.watch(quiet=True) as watch:
        for _ in range(2):
            x = w
            for _ in range(8000):
                x = x.neg()
            x.backward()
            w.grad = None
        del x
    print(watch.report.backwards)
threading.stack_size(1 << 20)
threading.Thread(target=train).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "2\n")
