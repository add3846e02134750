"""This module lists the parameters that no backward pass or optimizer has reached, such as frozen ones, so that the
report can show all of a model.

`names.py` calls it after each search of the program's variables.
"""

from __future__ import annotations

from torch import nn

from gradwatch.model.measures import ParametersFound
from gradwatch.observe.naming.search import Survey
from gradwatch.observe.tracing.lines import tracer
from gradwatch.observe.tracking.registry import Registry


def parameters_in(survey: Survey, registry: Registry) -> ParametersFound:
    """Return an event with the untracked parameters of the models in use, each with whether it is frozen.

    A model is an outermost module that the search has found. It is in use if it holds a tracked leaf, or the line
    tracer has seen some part of it being called.
    """
    called = {id(ref()) for ref in tracer().outermost}
    roots = {root for root, modules in survey.modules.items() if not called.isdisjoint(map(id, modules))}
    roots.update(id(sighting.root) for key, sighting in survey.tensors.items() if key in registry.leaves)
    frozen = {}
    for key, sighting in survey.tensors.items():
        if sighting.is_registered and key not in registry.leaves and id(sighting.root) in roots:
            tensor = sighting.tensor
            leaf = registry.note(tensor).leaf
            leaf.shape = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
            frozen[leaf] = not tensor.requires_grad
    return ParametersFound(frozen)
