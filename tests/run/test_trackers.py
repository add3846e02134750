"""`log_every`, and logging to the real W&B and MLflow, both of which write to a local folder only."""

import json
import os
import struct

import pytest
from programs import MODEL, SGD
from samples import command, write

import gradwatch

LOOP = """
losses, norms = [], []
def train(steps, log=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        losses.append(value.item()), norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
        optimizer.step()
        log(step)
"""


def test_log_every_logs_those_steps_with_every_key(run):
    calls = {}
    outcome = run(SGD, LOOP, "train(130)", log=lambda metrics, step: calls.update({step: metrics}), log_every=25)
    assert list(calls) == [25, 50, 75, 100, 125]
    for step, metrics in calls.items():
        assert (metrics["loss"], metrics["lr"]) == (outcome.variables["losses"][step - 1], 0.01)
        assert metrics["grad_norm_before_clip"] == pytest.approx(outcome.variables["norms"][step - 1])
        assert metrics["grad_norm"] == pytest.approx(0.01, rel=1e-3) and metrics["change/model.0.bias"] > 0


def test_log_every_follows_updates_by_hand(run):
    steps, update = [], "for p in model.parameters(): p.data -= 0.01 * p.grad"
    loop = f"for _ in range(90):\n  model.zero_grad(); loss().backward()\n  {update}"
    run(MODEL, loop, log=lambda metrics, step: steps.append(step), log_every=30)
    assert steps == [30, 60, 90]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"log": print, "log_every": 0}, "1 or more"), ({"log_every": 5}, "give `log` too"), ({"log": "w&b"}, '"wandb"')],
)
def test_bad_options_are_named(options, complaint):
    with pytest.raises(gradwatch.UsageError, match=complaint):
        gradwatch.watch(**options)


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def rows_of(path):
    """A run's file is a log in LevelDB's format: after a header, records in parts that stay within 32 KiB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            record, whole = Record.FromString(whole), b""
            if record.HasField("history"):
                yield {
                    item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item
                }


@pytest.mark.parametrize(
    ("given", "argument"),
    [("name", ""), *((given, ", step=step") for given in ("name", "before init", "after init", "another run"))],
)
def test_wandb_keeps_all_the_programs_own_metrics(run, wandb, tmp_path, given, argument):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    early = wandb.log
    with wandb.init(mode="offline", settings=settings, reinit="create_new" if given == "another run" else None) as own:
        log = {"name": "wandb", "before init": early, "after init": wandb.log, "another run": own.log}[given]
        with gradwatch.watch(quiet=True, log=log) as watch:
            exec(SGD + LOOP + f"train(20, lambda step: own.log({{'loss': step}}{argument}))", variables := {"own": own})
    wandb.teardown()
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = list(rows_of(path))
    assert [(row["_step"], row["loss"]) for row in rows] == [(step, step) for step in range(20)]
    ours = {row["gradwatch/step"]: row["gradwatch/loss"] for row in rows if "gradwatch/step" in row}
    assert len(ours) >= 19 and ours == {step: variables["losses"][step - 1] for step in ours}
    assert not watch.report.unchecked


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return pytest.importorskip("mlflow")


@pytest.mark.parametrize("is_named", [True, False])
def test_mlflow_gets_each_step_in_its_own_run_beside_the_programs_metrics(run, mlflow, is_named):
    program = """
        import mlflow
        for _ in range(2):
            with mlflow.start_run():
                train(3, lambda step: mlflow.log_metrics({"loss": step, "grad_norm": 1.0}, step=step))
    """
    outcome, client = run(SGD, LOOP, program, log="mlflow" if is_named else mlflow.log_metrics), mlflow.MlflowClient()
    runs = [tracked.info.run_id for tracked in client.search_runs(["0"], order_by=["start_time"])]

    def logged(key):
        return [[(metric.step, metric.value) for metric in client.get_metric_history(run_id, key)] for run_id in runs]

    losses = list(enumerate(outcome.variables["losses"], 1))
    assert logged("loss") == [[(0, 0), (1, 1), (2, 2)]] * 2 and logged("gradwatch/loss") == [losses[:3], losses[3:]]
    assert [len(values) for values in logged("gradwatch/grad_norm") + logged("gradwatch.grad_norm/model.0.bias")] == [
        3
    ] * 4
    assert mlflow.active_run() is None and not outcome.report.unchecked


def test_without_an_active_run_none_is_started_and_the_report_says_so(run, mlflow):
    report = run(SGD, LOOP, "train(2)", log=mlflow.log_metrics).report
    assert report.unchecked == ('`log="mlflow"` found no active run, so nothing was logged',)
    assert not mlflow.MlflowClient().search_runs(["0"])


@pytest.mark.skipif(os.name != "posix", reason="needs signal masks")
def test_the_tensorboard_writer_takes_no_signal_that_the_program_has_blocked(tmp_path):
    pytest.importorskip("tensorboard")
    ending = """
train(3)
import os, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.2)
print(signal.sigwait([signal.SIGTERM]) == signal.SIGTERM)
"""
    write(tmp_path, SGD + LOOP + ending)
    assert command(tmp_path, "run", "--tensorboard", "board", "--record", "r", "train.py").stdout == "True\n"
