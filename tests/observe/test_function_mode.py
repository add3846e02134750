"""While a forward pass is traced, each function that a mode could be handed gets the arguments that it gets alone."""

import inspect
import sys
import types

import pytest
import torch
from torch.overrides import get_overridable_functions

from gradwatch.observe.tracing import lines
from gradwatch.observe.tracing.forward import RecordingMode
from gradwatch.observe.tracing.recorder import Recorder

FUNCTIONS = [function for group in get_overridable_functions().values() for function in group]
WRITTEN_IN_PYTHON = [function for function in FUNCTIONS if isinstance(inspect.unwrap(function), types.FunctionType)]


def reraise(error):
    raise error


@pytest.fixture
def trace():
    if sys.gettrace():
        pytest.skip("another tool is tracing")
    yield RecordingMode(Recorder(lambda tensor: None, lambda node: None), reraise)
    lines.stop_all()


def entries(function, arguments):
    """The arguments of each entry into the function. Handed to a mode, it would be entered a second time."""
    seen, code = [], inspect.unwrap(function).__code__

    def note(frame, event, _):
        if event == "call" and frame.f_code is code:
            seen.append({name: id(value) for name, value in frame.f_locals.items() if name in arguments})

    sys.setprofile(note)
    try:
        function(**arguments)
    except Exception:  # the arguments are only markers, and few functions get far with them
        pass
    finally:
        sys.setprofile(None)
    return seen


@pytest.mark.filterwarnings("ignore")
def test_no_python_function_is_dispatched_again(trace):
    def arguments(function):
        named = [p for p in inspect.signature(function).parameters.values() if "VAR" not in p.kind.name]
        return {one.name: torch.ones(1) if index == 0 else object() for index, one in enumerate(named)}

    calls = [(function, arguments(function)) for function in WRITTEN_IN_PYTHON]
    plain = [entries(*call) for call in calls]
    with trace:
        dispatched = [entries(*call) for call in calls]
    assert len(calls) > 150 and sum(a != b for a, b in zip(plain, dispatched)) > 100  # what a bare mode does

    assert lines.tracer().start(sys._getframe()) and lines.tracer().push_mode(trace)
    traced = [entries(*call) for call in calls]
    assert lines.tracer().mode_slot.mode is trace
    assert [call[0] for call, a, b in zip(calls, plain, traced) if a != b] == []


def test_every_compiled_function_is_passed_the_very_objects_that_the_mode_got(trace):
    class Spy:
        def __init__(self, function):
            self.__name__, self.__self__ = function.__name__, getattr(function, "__self__", None)

        def __call__(self, *args, **kwargs):
            received.append((args, kwargs))
            return result

    args, kwargs, result = (torch.ones(1), object()), {"option": object()}, object()
    compiled = [function for function in FUNCTIONS if function not in WRITTEN_IN_PYTHON]
    for function in compiled:
        received = []
        assert trace.__torch_function__(Spy(function), (), args, kwargs) is result
        assert [list(map(id, (*given, *named.values()))) for given, named in received] == [
            list(map(id, (*args, *kwargs.values())))
        ]
    assert len(compiled) > 1000
