"""Ctrl-C, or an alarm whose handler raises, as a real signal at seeded moments of a loop."""

import random
import shutil
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import gradwatch


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interruption_is_never_swallowed_and_raises_no_false_alarm(by_hand, error, monkeypatch):
    monkeypatch.delenv("GRADWATCH_TESTING")  # under which an exception that we took for our own would be raised too
    model, rng, sent, caught = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), random.Random(0), [], 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    parameters = list(model.parameters())

    def interrupt(*_):
        sent.append(1)
        raise error

    def step():
        for p in parameters if by_hand else optimizer.zero_grad() or ():
            p.grad = None
        model(torch.ones(4, requires_grad=True)).square().sum().backward()  # a leaf that dies in each step
        for p in parameters if by_hand else optimizer.step() or ():
            p.data -= 1e-4 * p.grad

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with gradwatch.watch(quiet=True) as watch:
            step()
            for _ in range(400):
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3))
                    while len(sent) == caught:
                        step()
                    break  # it was sent, and did not arrive
                except error:
                    caught += 1
                    torch.set_grad_enabled(True)  # PyTorch's own step may be cut off before it restores this
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert (caught, watch.report.failed) == (400, False)
    assert [finding.message for finding in watch.report.findings if finding.severity != "note"] == []


def _fresh_step():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()

    return step


def _interrupt_at(is_due):
    """Raise as a signal handler would, at the first call of a Python function for which `is_due(frame)` holds."""

    def profile(frame, event, argument):
        if event == "call" and is_due(frame):
            raise KeyboardInterrupt  # which also removes this function

    sys.setprofile(profile)


def test_an_interruption_at_the_end_of_our_own_no_grad_leaves_gradients_on():
    def is_due(frame):
        return frame.f_code is torch.no_grad.__exit__.__code__ and "gradwatch." in frame.f_back.f_globals["__name__"]

    with gradwatch.watch(quiet=True):
        step = _fresh_step()
        _interrupt_at(is_due)
        with pytest.raises(KeyboardInterrupt):
            step()
        assert torch.is_grad_enabled()


def test_a_loss_that_an_exception_keeps_from_its_backward_is_not_unused():
    with gradwatch.watch(quiet=True) as watch:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        for attempt in range(40):
            try:
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(model(torch.ones(2, 4)), torch.ones(2, 1))
                if attempt % 2:
                    raise TimeoutError
                loss.backward()
                optimizer.step()
            except TimeoutError:
                continue
    assert watch.report.findings == []


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs an alarm")
def test_an_alarm_that_rings_while_the_report_is_being_saved_reaches_the_program(tmp_path, monkeypatch):
    """`shutil.copymode` is called under `suppress(OSError)`, and a `TimeoutError` is one."""
    copy_mode, rung = shutil.copymode, []

    def ring(*paths):
        if not rung:
            rung.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM))
        copy_mode(*paths)

    def out_of_time(*_):
        raise TimeoutError

    monkeypatch.setattr(shutil, "copymode", ring)
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    before = signal.signal(signal.SIGALRM, out_of_time)
    try:
        with gradwatch.watch(quiet=True, save=tmp_path / "report.json") as watch:
            with pytest.raises(TimeoutError):
                for _ in range(40):  # the stale gradient has the report saved
                    weight.square().sum().backward()
                    optimizer.step()
            assert "stale-grad" in (tmp_path / "report.json").read_text()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert watch.report.unchecked == () and "gradwatch" not in [thread.name for thread in threading.enumerate()]
