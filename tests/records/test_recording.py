"""The recorder: its sketches, that it does no harm, and where it works."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import recorded as r
import torch
from programs import SGD
from recorded import CONVNET, ENCODER, MLP, edited
from torch import nn
from torch.nn.modules import module as hooks

import gradwatch
from gradwatch.observe import private
from gradwatch.records.observe import sketches
from gradwatch.records.observe.sketches import sketch


@pytest.fixture(autouse=True)
def no_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("size", [1, 64, 4093, 300_001])
def test_the_sketches_of_parts_add_up(size):
    whole = torch.randn(size)
    for cut in (size // 3, size // 2):
        parts = sketches._of_flat(whole[:cut]) + sketches._of_flat(whole[cut:], cut)
        assert parts == pytest.approx(sketch(whole), abs=1e-3)


@pytest.mark.parametrize(
    "form",
    [lambda x: x.bfloat16(), lambda x: x.transpose(0, 2), lambda x: x[:, :-1], lambda x: torch.complex(x, x).conj()],
)
def test_a_large_tensor_is_sketched_in_pieces(monkeypatch, form):
    tensor = form(torch.randn(6, 50, 40))
    padding = form(torch.zeros(6, 50, 40).index_fill(1, torch.tensor(3), 1) * (torch.arange(40) < 1))
    whole = sketch(tensor), sketches.sketch_value(tensor), sketches.fingerprint_of(padding)
    monkeypatch.setattr(sketches, "_PIECE", 500)
    assert max(piece.numel() for piece in sketches._pieces(tensor)) <= 1000
    assert sketch(tensor) == pytest.approx(whole[0], abs=1e-3)
    assert sketches.sketch_value(tensor) == pytest.approx(whole[1], abs=1e-3)
    assert sketches.fingerprint_of(padding) == whole[2] is not None and sketches.fingerprint_of(tensor) is None


@pytest.mark.usefixtures("on_host")
def test_a_large_sparse_gradient_is_sketched_in_pieces(monkeypatch):
    dense = torch.randn(300, 40).relu()
    monkeypatch.setattr(sketches, "_PIECE", 500)
    assert sketch(dense.to_sparse(1)) == pytest.approx(sketch(dense), abs=1e-3)


def test_running_out_of_memory_leaves_a_tensor_out_and_says_so(run, tmp_path, monkeypatch):
    def of_flat(flat, offset=0, original=sketches._of_flat):
        if len(flat) in (16 * 8, 4 * 8):
            raise torch.OutOfMemoryError
        return original(flat, offset)

    monkeypatch.setattr(sketches, "_of_flat", of_flat)
    outcome = run(SGD, "for _ in range(3): loss().backward(); optimizer.step()", record=tmp_path / "record")
    assert outcome.rules == ["stale-grad"]
    assert any("want of memory" in note for note in gradwatch.compare(tmp_path / "record", tmp_path / "record").notes)


@pytest.mark.parametrize("columns", [64, 768, 4096])
def test_a_sketch_keeps_the_norm_of_structured_tensors(columns):
    torch.manual_seed(0)
    one_column = torch.zeros(200, columns).index_fill(1, torch.tensor(5), 1.0)
    outer = torch.outer(torch.randn(200), torch.randn(columns))
    for tensor, error in ((torch.ones(200, columns), 0.6), (outer, 0.3), (one_column, 0.3)):
        assert np.linalg.norm(sketch(tensor)) == pytest.approx(tensor.norm().item(), rel=error)


def test_a_sketch_depends_on_the_values_alone(device):
    tensor = torch.randint(-4, 5, (90, 100)).float()
    expected = sketch(tensor).tolist()
    for other in (tensor.T.contiguous().T, tensor.bfloat16(), tensor.long(), tensor.to_sparse()):
        assert sketch(other).tolist() == expected
    with torch.autocast(device, torch.bfloat16):
        assert sketch(tensor * 1.001) == pytest.approx(1.001 * np.array(expected), abs=1e-3)
    assert sketch(torch.ones(3, device="meta")) is sketch(nn.UninitializedParameter()) is None
    assert sketch(torch._efficientzerotensor(3)) is None


def test_a_sketched_storage_can_still_be_resized():
    for tensor in (torch.ones(5), torch.ones(5, dtype=torch.float64)):
        sketch(tensor), sketches.sketch_value(tensor)
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize(("program", "edits"), [(CONVNET, []), (ENCODER, [r.BFLOAT16, {"dropout=0.0": "dropout=0.2"}])])
def test_recording_changes_no_bit(run, tmp_path, program, edits):
    text = (
        edited(program, *edits, r.steps(3)) + "with torch.no_grad():\n    out = model.eval()(x)\nnext = torch.rand(3)"
    )
    exec(text, plain := {})
    watched = run(text, record=tmp_path / "a").variables
    for one, other in zip(*([v["out"], v["next"], *v["model"].state_dict().values()] for v in (plain, watched))):
        assert torch.equal(one, other)


def test_nothing_is_kept_alive_or_left_behind(tmp_path):
    compile_ = torch.compile
    with gradwatch.watch(quiet=True, record=tmp_path):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        output = model(torch.ones(2))
        output.backward()
        optimizer.step()
        refs = list(map(weakref.ref, (model, model.weight, optimizer, output)))
        del model, optimizer, output
        gc.collect()
        assert [ref() for ref in refs] == [None] * 4
    assert not (
        hooks._global_forward_hooks or hooks._global_forward_pre_hooks or hooks._global_forward_hooks_with_kwargs
    )
    assert torch.compile is compile_


def test_a_compiled_model_is_recorded_without_its_module_outputs(compared):
    compiled = {r.START: "model = torch.compile(model, backend='aot_eager', fullgraph=True)\n" + r.START}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*global hooks")
        result = compared(edited(MLP, r.steps(3)), edited(MLP, r.steps(3), compiled))
    assert result
    assert result.notes == ("`b`: module outputs were not recorded once `torch.compile` was used",)


@pytest.mark.skipif(torch.__version__.startswith("2.6."), reason="there an export counts as a use of `torch.compile`")
def test_a_strict_export_works_and_module_calls_are_recorded_after_it(compared):
    exported = r.at(2, "export(model, (x,), strict=True)")
    program = edited(MLP, r.steps(3), exported, {r.START: "from torch.export import export\n" + r.START})
    first = compared(program, edited(program, r.at(3, "model[1] = nn.Tanh()"))).first
    assert (first.step, first.stage) == (3, "forward")
    assert not hooks._global_forward_hooks


def test_the_compiler_is_noticed_only_when_it_is_used():
    torch.compiler.disable(lambda: None)()
    assert not private.has_compiled()
    torch.compile(lambda: None, backend="eager")
    assert private.has_compiled()


def test_a_cache_is_not_compared_and_a_pause_is_not_recorded(compared):
    cache = {r.START: "model.register_buffer('cache', torch.ones(1), persistent=False)\n" + r.START}
    aside = r.at(3, "import gradwatch\n        with gradwatch.paused():\n            loss(x, y).backward()")
    assert compared(edited(MLP, cache), edited(MLP, cache, {"ones(1)": "zeros(1)"}, aside))


def test_threads_are_compared_one_by_one(compared):
    text = """
import threading, torch
def train(rate):
    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=rate)
    for _ in range(5):
        optimizer.zero_grad()
        w.square().sum().backward()
        optimizer.step()
threads = [threading.Thread(target=train, args=(rate,), name=str(n)) for n, rate in enumerate((0.1, 0.2))]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    assert compared(text, text)
    result = compared(text, text.replace("0.2", "0.3"))
    assert result.first.factor == pytest.approx(1.5)


def test_experiments_leave_no_trace_in_a_record(record):
    assert gradwatch.compare(record(edited(CONVNET)), record(edited(CONVNET), experiments=True, thorough=True))


def test_a_decorated_step_is_recorded(record):
    decorated = {"def loss(": "import gradwatch\n@gradwatch.watch(quiet=True, record='own')\ndef loss("}
    exec(edited(MLP, decorated), variables := {})
    variables["loss"].close()
    assert gradwatch.compare(record(edited(MLP)), "own").judged == 12


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_buffers_of_a_scripted_model_are_recorded(record):
    scripted = {"optimizer = ": "model = torch.jit.script(model)\noptimizer = "}
    reset = r.at(3, "model.state_dict()['0.1.running_mean'].zero_()")
    plain = record(edited(CONVNET, scripted, r.steps(4)))
    first = gradwatch.compare(plain, record(edited(CONVNET, scripted, r.steps(4), reset))).first
    assert (first.step, first.stage, first.names) == (3, "weights", ("model.0.1.running_mean",))
    eager = gradwatch.compare(plain, record(edited(CONVNET, r.steps(4))))
    assert eager.same and not eager.notes
