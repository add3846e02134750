"""Trains PyTorch's own samples with and without a watch, and writes down where the two runs differ.

    python pytorch_samples.py SHARE OUT.json [GLOB]

A case is one sample in one kind of loop. SHARE is `all`, or how many cases to draw for each operator, module and
optimizer. GLOB picks some by name, as in `operator:linalg.*`.

This is a program of its own because importing `torch.testing._internal` changes global state.
"""

import copy
import faulthandler
import fnmatch
import itertools
import json
import random
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs, optim_db
from torch.utils._pytree import tree_leaves, tree_map_only

import gradwatch

STEPS = 6
# The last two look like faults, so gradwatch traces their forward passes to find the cause.
LOOPS = ("plain", "unused parameter", "constant term")


@dataclass
class Program:
    forward: Callable
    state: Callable
    """Gives every tensor that the program holds. Those that require grad are trained."""
    optimizer: Callable = field(default=partial(torch.optim.SGD, lr=1e-3))
    has_closure: bool = False


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def fresh(tree):
    """A copy in which each tensor is a new leaf, with the strides that it had."""

    def leaf(tensor):
        values = copy.deepcopy(tensor.detach()) if tensor.layout == torch.strided else tensor.detach().clone()
        return values.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, leaf, tree)


def operator_program(info, sample):
    first, args, kwargs = inputs = fresh((sample.input, sample.args, sample.kwargs))
    return Program(lambda: info.op(first, *args, **kwargs), lambda: tensors_in(inputs))


def module_program(info, sample, training):
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = info.module_cls(*args, **kwargs).to(torch.float32).train(training)
    args, kwargs = inputs = fresh((sample.forward_input.args, sample.forward_input.kwargs))
    return Program(
        lambda: module(*args, **kwargs), lambda: [*module.parameters(), *module.buffers(), *tensors_in(inputs)]
    )


def optimizer_program(info, sample):
    table = nn.Embedding(5, 4, sparse=info.only_supports_sparse_grads)
    head = [] if info.only_supports_sparse_grads else [nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 3, bias=False)]
    model = nn.Sequential(table, *head)
    make = partial(info.optim_cls, **copy.deepcopy(sample.kwargs))
    return Program(
        lambda: model(torch.randint(5, (6,))), lambda: [*model.parameters()], make, info.step_requires_closure
    )


def operator_samples(info):
    return [
        partial(operator_program, info, sample)
        for dtype in (torch.float32, torch.complex64)
        if dtype in info.supported_backward_dtypes("cpu") and info.supports_dtype(dtype, "cpu")
        for sample in info.sample_inputs("cpu", dtype, requires_grad=True)
    ]


def module_samples(info):
    return [
        partial(module_program, info, sample, training)
        for training in ((True, False) if info.train_and_eval_differ else (True,))
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
        )
        if sample.forward_input is not None
    ]


def optimizer_samples(info):
    # A differentiable step refuses to update leaves.
    samples = _get_optim_inputs_including_global_cliquey_kwargs("cpu", torch.float32, info, skip=("differentiable",))
    return [partial(optimizer_program, info, sample) for sample in samples]


def subjects():
    """The name of each operator, module and optimizer, and a function that lists its samples."""
    yield from ((f"operator:{i.full_name}", partial(operator_samples, i)) for i in op_db if i.supports_autograd)
    yield from ((f"module:{i.name}", partial(module_samples, i)) for i in module_db)
    yield from ((f"optimizer:{i.name}", partial(optimizer_samples, i)) for i in optim_db)


def dense(tensor):
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def bits(tensor):
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    values = dense(tensor.detach()).resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
    raw = values.view(torch.uint8).numpy().tobytes() if values.numel() else b""
    return tensor.dtype, tensor.shape, tensor.layout, tensor.requires_grad, raw


def train(build, loop, seen):
    """Runs the loop, and puts what it computes in `seen`. Gradients are only read at the end, as reads are watched."""
    program = build()
    trained = [tensor for tensor in program.state() if tensor.requires_grad]
    unused = [nn.Parameter(torch.ones(2, 2))] if loop == "unused parameter" else []
    optimizer = program.optimizer(trained + unused)

    def closure():
        optimizer.zero_grad()
        outputs = tensors_in(program.forward())
        seen["outputs"] += map(bits, outputs)
        loss = sum(dense(output).abs().tanh().sum() for output in outputs if output.requires_grad)
        if loop == "constant term":
            loss = loss + dense(trained[0].detach()).abs().sum()
        loss.backward()
        seen["passes"] += 1
        return loss

    for _ in range(STEPS):
        if program.has_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
    seen["weights"] = [bits(tensor) for tensor in program.state()]
    seen["gradients"] = [bits(tensor.grad) for tensor in trained]
    seen["optimizer state"] = [bits(tensor) for tensor in tensors_in(optimizer.state_dict()["state"])]


def seed():
    torch.default_generator.manual_seed(0)
    random.seed(0)


def outcome(build, loop, watch=None):
    seed()
    seen = {"outputs": [], "passes": 0, "weights": None, "gradients": None, "optimizer state": None, "error": None}
    try:
        if watch is None:
            train(build, loop, seen)
        else:
            with watch:
                train(build, loop, seen)
    except Exception as error:
        seen["error"] = f"{type(error).__name__}: {error}"
    return seen | {"random state": (bits(torch.get_rng_state()), random.getstate())}


def compare(build, loop, tally):
    """What the watch changed, in words; empty if nothing."""
    watch = gradwatch.watch(thorough=True, quiet=True)
    plain, watched = outcome(build, loop), outcome(build, loop, watch)
    if plain != watched and any(outcome(build, loop) != plain for _ in range(3)):
        tally["not reproducible"] += 1
        return ""
    tally["raised" if plain["error"] else "trained"] += 1
    if changed := [part for part in plain if plain[part] != watched[part]]:
        errors = f" ({plain['error']!r} became {watched['error']!r})" if "error" in changed else ""
        return f"changed {', '.join(changed)}{errors}"
    if not plain["error"] and watch.report.backwards != plain["passes"]:
        return f"counted {watch.report.backwards} of {plain['passes']} passes"
    return ""


def main(share, out, pattern="*"):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills the memory that `empty` gives
    results = {kind: {"tally": Counter(), "differences": []} for kind in ("operator", "module", "optimizer")}
    for name, list_samples in subjects():
        if not fnmatch.fnmatchcase(name, pattern):
            continue
        print(name, file=sys.stderr, flush=True)  # so that a crash shows where it happened
        seed()
        cases = list(itertools.product(enumerate(list_samples()), LOOPS))
        if share != "all":
            cases = random.Random(name).sample(cases, min(int(share), len(cases)))
        result = results[name.partition(":")[0]]
        for (index, build), loop in cases:
            if difference := compare(build, loop, result["tally"]):
                result["differences"].append(f"{name}, sample {index}, {loop}: {difference}")
    Path(out).write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
