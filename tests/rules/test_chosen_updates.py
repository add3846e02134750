"""A program that chooses which passes to apply gets notes, and a loop that loses passes by its shape gets warnings."""

import pytest
from programs import MODEL

NETS = """
nets = [nn.Linear(4, 1) for _ in range({count})]
optimizers = [torch.optim.SGD(net.parameters(), 0.05) for net in nets]
def backward(net):
    net.zero_grad()
    value = nn.functional.mse_loss(net(x), y)
    value.backward()
    return value.item()
"""


def found(outcome):
    return [(finding.rule, finding.severity) for finding in outcome.report.findings]


@pytest.mark.parametrize(("count", "steps", "severity"), [(1, 60, "warning"), (3, 60, "note"), (3, 120, "note")])
@pytest.mark.parametrize("skip", ["continue", "optimizer.zero_grad()"])
def test_a_model_that_stops_training_is_a_note_only_among_others(run, count, steps, severity, skip):
    loop = f"""
        for step in range({steps}):
            for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
                backward(net)
                if step >= 10 + 40 * i:
                    {skip}
                optimizer.step()
    """
    outcome = run(MODEL, NETS.format(count=count), loop)
    assert found(outcome) == [("discarded-grad", severity)]
    assert outcome.report.findings[0].help.startswith("nothing, if") == (severity == "note")


@pytest.mark.parametrize("choices", [4, 3], ids=["all win", "one never wins"])
def test_experts_of_which_one_learns_from_each_batch_get_notes(run, choices):
    loop = f"""
        import random
        winners = random.Random(0)
        for step in range(80):
            for net in nets:
                backward(net)
            optimizers[winners.randrange({choices})].step()
    """
    assert {severity for _, severity in found(run(MODEL, NETS.format(count=4), loop))} == {"note"}


def test_a_step_for_each_epoch_is_a_warning_though_the_clients_differ_in_size(run):
    loop = """
        for turn in range(3):
            for net, optimizer, batches in zip(nets, optimizers, (3, 7, 4, 9, 5)):
                for _ in range(batches):
                    backward(net)
                optimizer.step()
    """
    assert found(run(MODEL, NETS.format(count=5), loop)) == [("discarded-grad", "warning")]


@pytest.mark.parametrize("count", [1, 27])
def test_a_models_share_of_lost_passes_is_its_own(run, count):
    loop = """
        for step in range(1, 25):
            for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
                backward(net)
                if i or step % 4 == 0:
                    optimizer.step()
    """
    finding = run(MODEL, NETS.format(count=count), loop).only("discarded-grad")
    assert (finding.severity, finding.count, finding.first_step) == ("warning", 18, 1)


@pytest.mark.parametrize(("count", "severity"), [(1, "error"), (3, "warning")])
def test_a_clear_before_the_step_is_an_error_only_if_the_call_never_trains(run, count, severity):
    loop = """
        for step in range(20):
            for i, (net, optimizer) in enumerate(zip(nets, optimizers)):
                backward(net)
                if i == 0:
                    optimizer.zero_grad()
                optimizer.step()
    """
    assert found(run(MODEL, NETS.format(count=count), loop)) == [("discarded-grad", severity)]


def test_a_step_outside_the_loop_over_the_models_is_one_finding_without_a_patch(run):
    loop = """
        for step in range(20):
            for net in nets:
                backward(net)
            optimizers[-1].step()
    """
    finding = run(MODEL, NETS.format(count=5), loop).only("missing-step")
    assert (finding.severity, len(finding.tensors), finding.edits) == ("warning", 8, ())
    assert "nor that of 3 other optimizers" in finding.message


def test_folds_that_never_step_are_one_finding_with_a_patch(run):
    loop = """
        for fold in range(3):
            net = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(net.parameters(), 0.05)
            for step in range(10):
                optimizer.zero_grad()
                nn.functional.mse_loss(net(x), y).backward()
    """
    [edit] = run(MODEL, loop).only("missing-step").edits
    assert [line.strip() for line in edit.added] == ["optimizer.step()"]
