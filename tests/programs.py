"""Runs small training programs under a watch."""

import runpy
from dataclasses import dataclass

import pytest

import gradwatch

MODEL = """
import torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
x, y = torch.randn(16, 4), torch.randn(16, 1)
def loss():
    return nn.functional.mse_loss(model(x), y)
"""
SGD = MODEL + "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)\n"


def need_saved_tensors():
    from gradwatch.observe import private

    if not private.CAN_SEE_SAVED_HOOKS:
        pytest.skip("this torch cannot tell whether a saved tensor is safe to read")


@dataclass
class Outcome:
    report: gradwatch.Report
    variables: dict
    error: Exception | None

    @property
    def rules(self):
        return [finding.rule for finding in self.report.findings if finding.severity != "note"]

    def only(self, rule):
        assert self.rules == [rule], self.rules
        return self.report.findings[0]


def run(path, raises=(), **options):
    """`raises` is what the program may end with; anything else fails the test."""
    variables, error = {}, None
    try:
        with gradwatch.watch(**{"quiet": True, **options}) as watch:
            variables = runpy.run_path(str(path), run_name="__main__")
    except raises as caught:
        error = caught
    return Outcome(watch.report, variables, error)
