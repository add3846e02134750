import contextlib
import copy
import gc
import io
import pickle
import runpy
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from programs import MODEL, SGD
from torch import nn
from torch.optim import lr_scheduler
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import TorchDispatchMode

import gradwatch
from gradwatch.observe import private
from gradwatch.run.catalog import RULES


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
        sys,
        nn.Module,
        nn.utils,
        torch.amp.GradScaler,
    ]
    owners += [torch.optim.Optimizer, nn.utils.clip_grad, nn.parallel.DistributedDataParallel]
    owners += [torch.serialization, *(kind for kind in vars(lr_scheduler).values() if isinstance(kind, type))]

    def state():
        hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
        hooks += (
            nn.modules.module._global_parameter_registration_hooks,
            nn.modules.module._global_module_registration_hooks,
        )
        return (
            [dict(vars(owner)) for owner in owners],
            list(map(len, hooks)),
            sys.gettrace(),
            private.function_mode_count(),
        )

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
        for _ in range(8):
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


def test_a_traced_call_keeps_the_arguments_that_a_mode_would_lose(run):
    program = """
        weight, modes = torch.rand(16, 1), []
        for _ in range(8):
            optimizer.zero_grad()
            modes.append(torch._C._len_torch_function_stack())
            nn.functional.l1_loss(model[2](model[:2](x).detach()), y, weight=weight).backward()
            optimizer.step()
    """
    expected = {}
    exec(SGD + textwrap.dedent(program), expected)
    variables = run(SGD, program).variables
    assert 1 in variables["modes"] and variables["modes"][-1] == 0
    assert torch.equal(variables["model"][2].weight, expected["model"][2].weight)


def test_the_programs_locals_are_not_refilled():
    def main():
        options = locals()
        model, optimizer = pieces()
        train(model, optimizer)
        return sorted(options)

    plain = main()
    with gradwatch.watch(quiet=True):
        assert main() == plain


def test_a_saved_tensor_that_can_be_read_once_is_left_for_backward(run):
    program = """
        class Once(torch.autograd.Function):
            clear_saved_tensors_on_access = True
            forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * torch.nan)
            backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0])
        Once.apply(model(x)).sum().backward()
    """
    assert run(MODEL, program).variables["model"][0].weight.grad.isfinite().all()


def test_a_thread_that_assigns_data_does_not_deadlock_with_the_first_passes(tmp_path):
    (tmp_path / "train.py").write_text(
        SGD
        + """
import threading
def refresh():
    while not done:
        model[0].bias.data = model[0].bias.data
done, thread = False, threading.Thread(target=refresh)
thread.start()
for _ in range(40):
    loss()
done = True
"""
    )
    command = [sys.executable, "-m", "gradwatch", "run", tmp_path / "train.py"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 0


@pytest.mark.parametrize(
    "oddity",
    [
        "torch.autograd.backward([], [])",
        "torch.sparse.mm(torch.eye(4).to_sparse_csr() * torch.nan, model[0].weight.T).sum().backward()",
        "nn.utils.clip_grad_norm_(set(model.parameters()), 1.0); "
        "optimizer.param_groups[0]['params'] = set(model.parameters())",
        "z = torch.ones(2, dtype=torch.cfloat, requires_grad=True); "
        "torch.view_as_real(z).sum().backward(); torch.optim.Adam([z]).step()",
    ],
)
def test_oddities_do_not_end_the_watch(run, oddity):
    loop = f"for _ in range(4):\n  loss().backward()\n  optimizer.step()\n  {oddity}\n  optimizer.zero_grad()"
    report = run(SGD, loop, thorough=True).report
    assert not report.failed and report.updates >= 4


def test_compiled_autograd_works_and_a_compile_that_never_runs_changes_nothing(run):
    program = """
        for _ in range(3):
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss().backward()
            optimizer.step()
    """
    assert run(SGD, program).rules == ["stale-grad"]
    cut = run("import torch; torch.compile(torch.sin)", RULES["missing-grad"].wrong).only("missing-grad")
    assert "detach" in cut.location.source


def test_schedulers_modes_and_loads_leave_the_programs_objects_as_they_were():
    def saved():
        torch.manual_seed(0)
        model, optimizer = pieces()
        outer, schedule = nn.Sequential(model, nn.Dropout()), lr_scheduler.StepLR(optimizer, 2)
        for _ in range(3):
            train(model, optimizer)
            schedule.step()
            outer.eval()
            for part in (outer, optimizer, schedule):
                part.load_state_dict(copy.deepcopy(part).state_dict())
        return schedule.state_dict(), [sorted(vars(part)) for part in (outer, optimizer, schedule)], repr(optimizer)

    plain = saved()
    with gradwatch.watch(quiet=True):
        assert saved() == plain


def test_a_schedulers_warning_names_the_same_line(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SGD + "torch.optim.lr_scheduler.StepLR(optimizer, 2).step()")
    places = []
    for watch in (contextlib.nullcontext(), gradwatch.watch(quiet=True)):
        with watch, pytest.warns(UserWarning, match="before `optimizer.step") as caught:
            runpy.run_path(str(path))
        places.append((caught[0].filename, caught[0].lineno))
    assert places[0] == places[1]


def test_the_programs_unpack_hook_runs_no_more_often_under_a_watch():
    """Validation in train mode, and losses that keep their graphs, both make the observer look at saved tensors."""

    def count_unpacks():
        model, unpacked, kept = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), [], []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: unpacked.append(1) or x):
            for step in range(40):
                optimizer.zero_grad()
                output = model(torch.randn(8, 4))
                kept.append(output.exp().sum())
                output.square().mean().backward()
                optimizer.step()
                if step % 5 == 4:
                    with torch.no_grad():
                        model(torch.randn(8, 4)).square().mean().item()
        return len(unpacked)

    with gradwatch.watch(quiet=True):
        watched = count_unpacks()
    assert watched == count_unpacks()
