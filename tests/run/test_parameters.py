"""`report.parameters`, the closing line, and `log=`."""

import math
from dataclasses import replace

import pytest
import samples
import torch
from programs import MODEL, SGD

import gradwatch
from gradwatch.report.merge import merge
from gradwatch.report.storage import as_json
from gradwatch.report.wording import verdict


def loop(steps, loss="loss()"):
    return f"for step in range({steps}):\n  optimizer.zero_grad()\n  {loss}.backward()\n  optimizer.step()"


def statuses(report):
    return {row.name: row.status for row in report.parameters}


EVERY_STATUS = """
import torch
from torch import nn
torch.manual_seed(0)
def main():
    names = "frozen", "trained", "left_out", "unused", "masked", "stuck"
    model = nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in names})
    model.frozen.requires_grad_(False)
    backbone, bystander = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
    groups = [{"params": model[name].parameters()} for name in ("trained", "unused", "masked")]
    adam = torch.optim.AdamW([*groups, {"params": model.stuck.parameters(), "lr": 0.0}], lr=0.01)
    for _ in range(8):
        adam.zero_grad()
        x = backbone(torch.randn(5, 4))
        y = model.stuck(model.left_out(model.trained(model.frozen(x)))) + 0 * model.masked(x)
        y.square().mean().backward()
        adam.step()
main()
"""


def test_each_status_even_after_the_model_is_gone(run):
    report = run(EVERY_STATUS).report
    assert [(row.name, row.shape, row.status, row.optimizer, row.lr) for row in report.parameters] == [
        ("model.frozen.weight", (4, 4), "frozen", None, None),
        ("model.trained.weight", (4, 4), "trained", "adam", 0.01),
        ("model.left_out.weight", (4, 4), "not-optimized", None, None),
        ("model.unused.weight", (4, 4), "no-gradient", "adam", 0.01),
        ("model.masked.weight", (4, 4), "zero-gradient", "adam", 0.01),
        ("model.stuck.weight", (4, 4), "unchanged", "adam", 0.0),
        ("backbone.weight", (4, 4), "frozen", None, None),
        ("backbone.bias", (4,), "frozen", None, None),
    ]
    assert verdict(report).endswith("; 1 of 4 optimized tensors changed, 3 frozen, 1 not optimized")


@pytest.mark.parametrize(
    "update",
    [
        "optimizer.step()",
        "optimizer.step(lambda: None)",
        "with torch.no_grad(): w -= 0.01 * w.grad",
        "w.data = w.data - 0.01 * w.grad",
    ],
)
@pytest.mark.parametrize(("shape", "error"), [((8, 8), 1e-4), ((500, 400), 0.1)])
def test_the_figures_are_those_of_the_last_update(run, update, shape, error):
    outcome = run(f"""
        import torch
        torch.manual_seed(0)
        w = torch.randn{shape}.requires_grad_()
        optimizer = torch.optim.SGD([w], lr=0.01) if {"optimizer" in update} else None
        for _ in range(3):
            w.grad = None
            for _ in range(2):
                (w - 1).square().sum().backward()
            before = w.detach().clone()
            {update}
    """)
    [row], w, before = outcome.report.parameters, outcome.variables["w"], outcome.variables["before"]
    assert (row.name, row.status, [point[0] for point in row.history]) == ("w", "trained", [1, 2, 3])
    assert row.grad_norm == pytest.approx(w.grad.norm().item(), rel=1e-4)
    assert row.change == pytest.approx(((w - before).norm() / before.norm()).item(), rel=error)


@pytest.mark.parametrize("sparse", [False, True])
def test_one_row_of_a_large_embedding_is_seen_to_move(run, sparse):
    outcome = run(f"""
        import torch
        torch.manual_seed(0)
        table = torch.nn.Embedding(50_000, 8, sparse={sparse})
        before = table.weight.detach().clone()
        optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
        table(torch.tensor([7])).sum().backward()
        optimizer.step()
    """)
    [row], before = outcome.report.parameters, outcome.variables["before"]
    assert (row.status, row.grad_norm) == ("trained", pytest.approx(math.sqrt(8)))
    assert row.change == pytest.approx(0.1 * math.sqrt(8) / before.norm().item(), rel=0.1)


def test_tensors_of_every_kind_share_an_optimizer(run):
    report = run("""
        import torch
        kinds = torch.float64, torch.bfloat16, torch.complex64
        ws = [torch.ones(shape, dtype=kind) for kind in kinds for shape in ((), (5000,), (3, 5000))]
        ws.append(torch.ones(40, 8, 4, 4).to(memory_format=torch.channels_last))
        optimizer = torch.optim.SGD([w.requires_grad_() for w in ws], lr=0.25)
        sum(w.conj().real.sum().float() for w in ws).backward()
        optimizer.step()
    """).report
    assert [row.change for row in report.parameters] == [0.25] * 10
    assert [row.grad_norm for row in report.parameters] == [
        pytest.approx(math.sqrt(math.prod(row.shape)), rel=0.01) for row in report.parameters
    ]


def test_a_scaler_leaves_no_factor_in_the_norm(run):
    outcome = run(
        MODEL,
        """
        optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler(x.device.type)
        [true] = torch.autograd.grad(loss(), model[0].weight)
        scaler.scale(loss()).backward()
        scaler.step(optimizer)
        """,
    )
    assert outcome.report.parameters[0].grad_norm == pytest.approx(outcome.variables["true"].norm().item(), rel=1e-4)


def test_a_gradient_whose_square_underflows_is_not_zero(run):
    row = run(SGD, loop(2, "(1e-30 * loss())")).report.parameters[0]
    assert row.status == "unchanged" and 1e-33 < row.grad_norm < 1e-28


def test_what_trains_only_between_looks_is_not_claimed_to_have_changed(run):
    report = run(SGD, loop(60, "(model[0].requires_grad_(step > 55) and loss())")).report
    assert verdict(report).endswith("2 of 4 optimized tensors changed, 2 updated but not measured")


def test_a_factor_that_starts_late_is_measured_until_it_trains(run):
    report = run("""
        import torch
        model = torch.nn.ParameterList(torch.full((2,), float(n % 2)) for n in range(400))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        for _ in range(10):
            optimizer.zero_grad()
            torch.stack(list(model)).view(200, 2, 2).prod(1).sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] = 0.1
    """).report
    assert {(row.status, len(row.history)) for row in report.parameters} == {("trained", 3)}


def test_a_run_with_nan_is_saved_and_read_back(run, tmp_path):
    report = run(SGD, loop(3, "(loss() * torch.nan)")).report
    report.save(tmp_path / "out.json")
    assert gradwatch.load(tmp_path / "out.json").parameters == report.parameters
    assert (report.parameters[0].status, report.parameters[0].grad_norm) == ("nonfinite", None)
    assert verdict(report).endswith("0 of 4 optimized tensors changed, 4 turned NaN or infinite")


def test_a_long_run_and_many_short_lived_models_keep_the_report_small(run):
    long = run(SGD, loop(400), thorough=True).report
    assert all(20 < len(row.history) <= 48 and row.history[-1][0] == 400 for row in long.parameters)
    many = run(
        MODEL,
        """
        def fit():
            model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
            model(x).sum().backward()
            optimizer.step()
        del model
        for _ in range(300):
            fit()
        """,
    ).report
    assert len(many.parameters) <= 6 and sum(row.count for row in many.parameters if row.status == "trained") == 600
    assert (len(many.history.loss), many.history.omitted) == (16, 2 * 284)
    assert len(as_json(replace(many, tensors=[]))) < 20_000


def test_models_that_are_made_in_a_function_are_all_counted(run):
    program = """
        def fit():
            model = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(20):
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()
        del model
        for _ in range(7):
            fit()
    """
    report = run(MODEL, program).report
    assert verdict(report) == "no findings in 14 tensors and 140 updates; 14 of 14 optimized tensors changed"
    assert [(row.name, row.count) for row in report.parameters] == [("model.weight", 7), ("model.bias", 7)]


def test_ranks_merge_into_one_row_for_each_parameter(run):
    whole, cut = run(SGD, loop(4)).report, run(SGD, loop(4, "model[2](torch.ones(8)).sum()")).report
    assert statuses(cut)["model.0.weight"] == "no-gradient"
    merged = merge([replace(cut, ranks=(0,)), replace(whole, ranks=(1,))])
    assert statuses(merged) == statuses(whole) and len(merged.parameters) == 4


CUT = "model[2](model[:2](x).detach()).sum()"


def test_a_cut_is_found_in_two_steps(run):
    assert "detach" in run(SGD, loop(2, CUT)).only("missing-grad").message


@pytest.mark.parametrize(
    ("steps", "loss", "rules"),
    [
        (1, "loss()", "stale-grad"),
        (1, CUT, "missing-grad or stale-grad"),
        (2, "model[2](model[:2](x).round()).sum()", "dead-grad"),
        (2, "(1e-30 * loss())", "lost-update"),
        (1, "(loss() + model[0].weight.detach().norm())", "constant-term or stale-grad"),
    ],
)
def test_a_short_run_says_what_it_could_not_judge(run, steps, loss, rules):
    line = verdict(run(SGD, loop(steps, loss)).report)
    assert line.startswith("no findings in") and f", but the run was too short to judge {rules};" in line


def test_two_healthy_steps_have_no_findings(run):
    line = "no findings in 4 tensors and 2 updates; 4 of 4 optimized tensors changed"
    assert verdict(run(SGD, loop(2)).report) == line


def test_weights_that_a_vanished_gradient_cannot_move_are_unchanged(run):
    found = statuses(run(SGD, loop(6, "model[2](1e-17 * model[:2](x) + 1).sum()")).report)
    assert (found["model.0.weight"], found["model.2.weight"]) == ("unchanged", "trained")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_bias_that_cancels_out_is_no_lost_update(run, dtype):
    model = (
        f"model[1] = nn.BatchNorm1d(8)\nmodel, x, y = model.to(torch.{dtype}), x.to(torch.{dtype}), y.to(torch.{dtype})"
    )
    report = run(MODEL, model, "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)", loop(30)).report
    assert not report.findings and statuses(report)["model.0.bias"] != "trained"


def test_log_gets_flat_floats_at_each_sampled_step(run):
    calls = []
    outcome = run(SGD, loop(140), log=lambda metrics, step: calls.append((step, metrics)))
    steps = [step for step, _ in calls]
    assert steps[:48] == [*range(1, 49)] and len(steps) in (49, 50) and 48 < steps[48] <= 81
    metrics, names = calls[-1][1], list(statuses(outcome.report))
    assert set(metrics) == {
        "loss",
        "lr",
        "grad_norm_before_clip",
        "grad_norm",
        "lr/optimizer",
        *(f"{a}/{b}" for a in ("grad_norm", "change") for b in names),
    }
    assert {type(value) for value in metrics.values()} == {float}
    assert metrics["grad_norm"] == pytest.approx(math.hypot(*(row.grad_norm for row in outcome.report.parameters)))


@pytest.mark.parametrize("update", ["for one in optimizers: one.step()", "for w in ws: w.data -= 0.1 * w.grad"])
def test_log_is_called_once_for_an_update_in_several_parts(run, update):
    calls = []
    run(
        f"""
        import torch
        ws = [torch.ones(2, requires_grad=True) for _ in range(2)]
        optimizers = [torch.optim.SGD([w], lr=0.1) for w in ws if {"step" in update}]
        for _ in range(3):
            (ws[0] * ws[1]).sum().backward()
            {update}
            for w in ws: w.grad = None
        """,
        log=lambda metrics, step: calls.append((step, sorted(key for key in metrics if "change" in key))),
    )
    assert calls == [(step, ["change/ws.0", "change/ws.1"]) for step in (1, 2, 3)]


@pytest.mark.parametrize("quiet", [False, True])
def test_a_log_that_raises_is_reported_once(run, capfd, quiet):
    report = run(SGD, loop(5), log=lambda metrics, step: 1 / 0, quiet=quiet).report
    assert (capfd.readouterr().err + "".join(report.unchecked)).count("`log` raised ZeroDivisionError") == 1
    assert (report.updates, report.failed) == (5, False)


def test_log_must_be_a_function():
    with pytest.raises(gradwatch.UsageError, match="`log` is a function"):
        gradwatch.watch(log="runs/")


def test_measuring_changes_no_bit(run):
    plain = {}
    exec(SGD + loop(20), plain)
    watched = run(SGD, loop(20), log=lambda *_: None).variables
    assert all(map(torch.equal, plain["model"].parameters(), watched["model"].parameters()))


def test_the_flags_of_run_and_show(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    samples.write(tmp_path, samples.LOOP + "train(3, True)")
    ran = samples.command(tmp_path, "run", "--parameters", "--tensorboard", "logs", "--json", "out.json", "train.py")
    shown = samples.command(tmp_path, "show", "--parameters", "out.json")
    assert ran.stderr == shown.stdout and "  weight    trained" in ran.stderr
    logged = events.EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("grad_norm/model.weight")
    assert [entry.step for entry in logged] == [1, 2, 3]
    assert logged[-1].value == pytest.approx(gradwatch.load(tmp_path / "out.json").parameters[0].grad_norm)
    refused = samples.command(tmp_path, "run", "--tensorboard", "train.py", "train.py")
    assert (refused.returncode, refused.stderr) == (2, "gradwatch: cannot write to the folder train.py: File exists\n")


def test_a_server_that_averages_clients_updated_by_hand_is_not_called_optimized_and_unchanged(run):
    program = """
    server = nn.Linear(4, 1)
    server(x)
    for step in range(4):
        model.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
            server.bias.copy_(model[2].bias)
    """
    assert verdict(run(MODEL, program).report).endswith("4 of 4 optimized tensors changed, 2 got no gradient")
