import copy
import gc
import io
import pickle
import runpy
import sys
import threading
import traceback
import warnings
import weakref

import pytest
import torch
import torch.fx.traceback
from programs import SGD
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import TorchDispatchMode

import gradwatch
from gradwatch.observe import private
from gradwatch.rules import RULES


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4, dtype=model.weight.dtype)).square().mean().backward()
        optimizer.step()


def pieces():
    model = nn.Linear(4, 1)
    return model, torch.optim.Adam(model.parameters(), lr=1e-3)


@pytest.mark.parametrize("name", [name for name in RULES if name != "unsynced-grad"])
def test_a_faulty_program_computes_prints_and_raises_the_same(name, tmp_path, capsys):
    path = tmp_path / "train.py"
    path.write_text(RULES[name].wrong)

    def outcome():
        torch.manual_seed(0)
        variables = {}
        try:
            exec(compile(path.read_text(), str(path), "exec"), variables)
            ending = None
        except Exception as error:
            frames = traceback.format_tb(error.__traceback__)
            if sys.version_info < (3, 11):  # where a bare `raise` cannot leave its own frame out
                frames = [frame for frame in frames if "in run_backward" not in frame.splitlines()[0]]
            ending = repr(error), frames
        tensors = [p for value in variables.values() if isinstance(value, nn.Module) for p in value.parameters()]
        return ending, repr([p.tolist() for p in tensors]), capsys.readouterr().out, torch.rand(1).item()

    plain = outcome()
    with gradwatch.watch(quiet=True):
        assert outcome() == plain


def test_every_patch_is_gone_afterwards(run):
    owners = [
        torch,
        torch.Tensor,
        torch.autograd,
        torch.utils,
        torch.overrides,
        torch.fx.traceback,
        torch.amp.GradScaler,
    ]
    owners += [torch.optim.Optimizer, nn.utils.clip_grad, nn.parallel.DistributedDataParallel]

    def state():
        hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
        hooks += (
            nn.modules.module._global_parameter_registration_hooks,
            nn.modules.module._global_module_registration_hooks,
        )
        anomaly = torch._C.is_anomaly_enabled(), torch._C.is_anomaly_check_nan_enabled()
        return [dict(vars(owner)) for owner in owners], list(map(len, hooks)), anomaly, private.function_modes()

    run(RULES["missing-grad"].wrong)  # PyTorch loads some of its attributes lazily
    before = state()
    run(RULES["missing-grad"].wrong.replace("range(5)", "range(1)"))  # it ends in the middle of a trace
    assert state() == before


def test_models_still_copy_pickle_save_swap_and_script():
    with gradwatch.watch(quiet=True) as watch, warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*hook.*")
        pair = pieces()
        for clone in (copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))):
            train(*pair)
            pair = clone(pair)
        train(*pair)
        torch.save(pair, io.BytesIO())
        torch.utils.swap_tensors(pair[0].weight, nn.Parameter(torch.ones(1, 4)))
        if hasattr(torch.jit, "trace"):  # gone in torch 2.16
            assert torch.jit.trace(pair[0], torch.ones(4))(torch.ones(4)) == pair[0](torch.ones(4))
    assert not watch.report.findings and watch.report.updates == 9


def test_graphs_locals_and_models_are_freed_at_once():
    def step(model, optimizer):
        hidden = model(torch.ones(4))
        hidden.grad_fn.metadata["marker"] = marker = torch.empty(0)
        hidden.sum().backward()
        optimizer.step()
        refs = [weakref.ref(thing) for thing in (hidden, marker, model.weight.grad)]
        del hidden, marker
        optimizer.zero_grad()
        return [ref() for ref in refs]

    gc.disable()
    try:
        with gradwatch.watch(quiet=True):
            model, optimizer = pieces()
            assert [step(model, optimizer) for _ in range(3)] == [[None] * 3] * 3
            weight = weakref.ref(model.weight)
            del model, optimizer
            assert weight() is None
    finally:
        gc.enable()


def test_the_non_leaf_warning_names_the_users_line(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("import torch\nresult = torch.ones(1, requires_grad=True) * 2\nresult.grad\n")
    with gradwatch.watch(quiet=True), pytest.warns(UserWarning, match="not a leaf") as caught:
        runpy.run_path(str(path))
    assert (caught[0].filename, caught[0].lineno) == (str(path), 3)


def test_the_programs_own_anomaly_mode_works_as_ever():
    with gradwatch.watch(quiet=True):
        assert not torch.is_anomaly_enabled()
        with pytest.warns(UserWarning, match="sqrt"), torch.autograd.set_detect_anomaly(True):
            assert torch.is_anomaly_enabled()
            with pytest.raises(RuntimeError, match="returned nan"):
                (torch.zeros(1, requires_grad=True).sqrt() * 0).sum().backward()
        assert not torch.is_anomaly_enabled()


def test_a_trace_keeps_the_transformers_fast_path(run):
    program = """
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        tokens, results, modes = torch.randn(2, 5, 16), [], []
        for _ in range(4):
            optimizer.zero_grad()
            model[2](model[:2](x).detach()).sum().backward()
            optimizer.step()
            with torch.no_grad(), torch.profiler.profile() as profile:
                results.append(layer(tokens))
            modes.append(torch._C._len_torch_function_stack())
            assert any("_transformer_encoder_layer_fwd" in event.name for event in profile.events())
    """
    variables = run(SGD, program).variables
    assert set(variables["modes"]) == {0, 1}
    assert all(torch.equal(result, variables["results"][0]) for result in variables["results"])


def test_a_dispatch_mode_sees_none_of_our_work():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    with Spy():
        train(*pieces())
    plain, seen = seen, []
    with gradwatch.watch(quiet=True), Spy():
        train(*pieces())
    assert seen == plain


@pytest.mark.parametrize("shares", [False, True])
def test_threads(shares):
    together, common = threading.Barrier(3), nn.Linear(4, 1)

    def work():
        pair = pieces()
        for _ in range(30):
            together.wait(60)
            if shares:
                common(torch.ones(4)).sum().backward()
            else:
                train(*pair, steps=1)

    with gradwatch.watch(quiet=True) as watch:
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (watch.report.findings, watch.report.backwards, bool(watch.report.unchecked)) == ([], 90, shares)
