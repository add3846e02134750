import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from programs import MODEL, SGD
from torch import nn

import gradwatch

FORGETFUL = "for _ in range(4):\n    loss().backward()\n    optimizer.step()"


def pieces():
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def backward(model):
    model(torch.ones(2)).square().sum().backward()


def rules(report):
    return [finding.rule for finding in report.findings]


def test_importing_does_not_import_torch():
    code = "import sys, gradwatch, gradwatch.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_things_made_before_the_block_are_found_and_named(capsys):
    model, optimizer = pieces()
    with gradwatch.watch() as watch:
        for _ in range(3):
            backward(model)
            optimizer.step()
        assert not watch.report.complete and rules(watch.report) == ["stale-grad"]
        assert capsys.readouterr().err.count("stale-grad") == 1
    assert watch.report.complete and watch.report.findings[0].tensors == ("model.weight", "model.bias")
    assert "optimizer.zero_grad()" in watch.report.findings[0].help
    printed = capsys.readouterr()
    assert not printed.out and "severity" in printed.err


def test_given_names_win():
    model, optimizer = pieces()
    with gradwatch.watch(names={"policy": model}, quiet=True) as watch:
        for _ in range(2):
            backward(model)
            optimizer.step()
    assert watch.report.findings[0].tensors == ("policy.weight", "policy.bias")


def test_strict_raises_before_the_bad_update():
    model, optimizer = pieces()
    with pytest.raises(gradwatch.GradientError, match="stale-grad") as caught, gradwatch.watch(strict=True, quiet=True):
        for _ in range(3):
            backward(model)
            before = model.weight.detach().clone()
            optimizer.step()
    assert torch.equal(before, model.weight)
    assert pickle.loads(pickle.dumps(caught.value)).report.findings[0].first_step == 2


def test_strict_raises_before_a_bad_update_by_hand():
    w = torch.ones((), requires_grad=True)
    with pytest.raises(gradwatch.GradientError), gradwatch.watch(strict=True, quiet=True):
        for _ in range(3):
            (2 * w).backward()
            with torch.no_grad():
                w -= w.grad
    assert w.item() == -1


def test_strict_raises_at_the_end_for_what_is_certain_only_then(run):
    outcome = run(SGD, "for _ in range(5): loss().backward()", strict=True, raises=gradwatch.GradientError)
    assert rules(outcome.error.report) == ["missing-step"]


def test_the_report_survives_an_interruption_and_a_file(tmp_path):
    model, optimizer = pieces()
    with pytest.raises(KeyboardInterrupt), gradwatch.watch(quiet=True):
        for _ in range(2):
            backward(model)
            optimizer.step()
        raise KeyboardInterrupt
    gradwatch.last_report().save(tmp_path / "run.json")
    assert gradwatch.load(tmp_path / "run.json") == gradwatch.last_report()
    assert rules(gradwatch.last_report()) == ["stale-grad"]


def test_an_interrupted_accumulation_is_no_missing_step(run):
    assert not run(SGD, "for _ in range(9): loss().backward()\nraise KeyError", raises=KeyError).report.findings


@pytest.mark.parametrize("clears", [True, False])
def test_a_decorated_function_sees_its_caller(capsys, clears):
    model, optimizer = pieces()
    other, other_optimizer = pieces()

    @gradwatch.watch
    def step(scale=1):
        """Its own words."""
        backward(model)

    for _ in range(4):
        step()
        optimizer.step()
        if clears:
            optimizer.zero_grad()
        backward(other)  # no business of this watch
        other_optimizer.step()
    assert step.report.backwards == 4 and "4 updates" not in capsys.readouterr().err
    assert rules(step.close()) == ["stale-grad"] * (not clears) == rules(step.close())
    assert capsys.readouterr().err.count("4 updates") == 1
    assert (step.__doc__, list(inspect.signature(step).parameters)) == ("Its own words.", ["scale"])


def test_methods_and_functions_that_only_compute_the_loss():
    class Trainer:
        def __init__(self):
            self.model, self.optimizer = pieces()

        @gradwatch.watch(quiet=True)
        def loss(self):
            return self.model(torch.ones(2)).square().sum()

    trainer = Trainer()
    for _ in range(3):
        trainer.loss().backward()
        trainer.optimizer.step()
    assert trainer.loss.report.findings[0].tensors == ("trainer.model.weight", "trainer.model.bias")
    trainer.loss.close()


def test_a_decorated_function_reports_at_exit(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        f"import gradwatch\n{SGD}@gradwatch.watch\ndef step():\n  loss().backward(); optimizer.step()\nstep(); step()"
    )
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert result.stderr.count("gradwatch: 1 error") == 1


def test_watches_nest_and_can_be_used_again():
    model, optimizer = pieces()
    inner = gradwatch.watch(quiet=True)
    with gradwatch.watch(quiet=True) as outer:
        for steps in (3, 1):
            optimizer.zero_grad()
            with inner:
                for _ in range(steps):
                    backward(model)
                    optimizer.step()
            assert (inner.report.backwards, rules(inner.report)) == (steps, ["stale-grad"] * (steps > 1))
    assert (outer.report.backwards, rules(outer.report)) == (4, ["stale-grad"])


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        (["stale-grad"], None),
        (["stale-grad:model.*"], None),
        (["stale-grad:*.0.*"], ("model.2.bias", "model.2.weight")),
    ],
)
def test_ignoring(run, ignore, left):
    report = run(SGD, FORGETFUL, ignore=ignore).report
    assert [tuple(sorted(finding.tensors)) for finding in report.findings] == [left] * bool(left)
    assert report.ignored == (not left)


def test_a_comment_silences_its_rule_on_its_line(run):
    program = MODEL + "optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)  {}\n"
    loop = "for _ in range(5):\n  model.zero_grad(); loss().backward(); optimizer.step()"
    comment = "# gradwatch: ignore[unoptimized-param]"
    assert run(program.format(comment), loop).report.ignored == 1
    assert run(program.format("# gradwatch: ignore[stale-grad]"), loop).rules == ["unoptimized-param"]


def test_nothing_is_blamed_on_a_pause(run):
    program = """
        import gradwatch
        for step in range(6):
            loss().backward()
            with gradwatch.paused():
                optimizer.step()
                loss().backward()
                optimizer.step()
                if step % 2:
                    optimizer.zero_grad()
    """
    assert run(SGD, program).rules == []
    assert run(SGD, program, FORGETFUL).rules == ["stale-grad"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gradwatch.watch(ignore=["stale-gard"]), "stale-grad"),
        (lambda: gradwatch.watch(nn.Linear(1, 1)), "needs no model"),
        (lambda: gradwatch.watch(names=["model"]), "maps names"),
        (lambda: gradwatch.watch(3), "decorates a function"),
    ],
)
def test_bad_arguments_name_the_way_out(call, message):
    with pytest.raises(gradwatch.UsageError, match=message):
        call()


@pytest.mark.parametrize("is_asked", [False, True])
def test_experiments_reach_the_observer(is_asked):
    with gradwatch.watch(quiet=True, experiments=is_asked) as watch:
        pass
    assert bool(watch.report.experiments) is is_asked
