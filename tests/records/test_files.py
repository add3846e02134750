"""A record on the disk: what it replaces, what survives, and what is refused."""

import errno
import os
import shutil
import signal
from pathlib import Path

import msgspec
import pytest
import recorded as r
from recorded import MLP, edited
from samples import command, write

import gradwatch
from gradwatch.records import format as fmt
from gradwatch.records.reader import RecordFile
from gradwatch.records.writer import Writer

# It draws no random numbers, which may change with PyTorch's release.
SAMPLE_PROGRAM = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(100, 90), torch.nn.Tanh())
for p in model.parameters():
    p.data = torch.arange(p.numel()).view_as(p).double().sin().float() / 10
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for step in range(3):
    optimizer.zero_grad()
    model(torch.arange(400).view(4, 100).add(step).double().cos().float()).square().mean().backward()
    optimizer.step()
"""
SHORT = edited(MLP, r.steps(4))


@pytest.mark.parametrize("version", range(1, fmt.FORMAT_VERSION + 1))
def test_a_record_of_each_format_compares_with_a_new_one(record, version):
    sample = Path(__file__).parents[1] / f"record-v{version}"
    assert gradwatch.compare(sample, record(SAMPLE_PROGRAM)).common == 3
    assert gradwatch.compare(sample, "a")
    first = gradwatch.compare(sample, record(SAMPLE_PROGRAM.replace("Tanh", "Softsign"))).first
    assert (first.stage, first.names[0]) == ("forward", "model.1")


def test_only_an_earlier_record_is_replaced(record, run):
    folder = Path(record(edited(MLP)))
    shutil.copy(folder / "rank0.gwrec", folder / "rank3.gwrec")
    (folder / "notes.txt").write_text("mine")
    run(SHORT, record=folder)
    assert sorted(os.listdir(folder)) == ["notes.txt", "rank0.gwrec"]
    assert (folder / "notes.txt").read_text() == "mine"
    assert gradwatch.compare(folder, folder).common == 4


@pytest.mark.parametrize(
    "edit",
    [
        {"import copy": "import no_such_module, copy"},
        {r.STEP: "    1 / 0\n"},
        {r.STEP: "    raise KeyboardInterrupt\n"},
        {r.START: "raise SystemExit(0)\n" + r.START},
    ],
    ids=["import", "after-backward", "interrupted", "help"],
)
def test_a_run_that_fails_before_its_first_update_leaves_an_earlier_record_alone(record, run, edit):
    folder = Path(record(SHORT))
    shutil.copy(folder / "rank0.gwrec", folder / "rank0-thread.gwrec")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    report = run(edited(SHORT, edit), record=folder, raises=BaseException).report
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert report.unchecked[-1].endswith("still holds an earlier run's record")


def test_an_earlier_record_gives_way_to_one_update_or_to_finished_passes(record, run):
    folder = Path(record(SHORT))
    for name in ("rank0-thread.gwrec", "rank0-process1.gwrec"):
        shutil.copy(folder / "rank0.gwrec", folder / name)
    run(edited(SHORT, r.at(2, "1 / 0")), record=folder, raises=ZeroDivisionError)
    assert os.listdir(folder) == ["rank0.gwrec"] and gradwatch.compare(folder, folder).common == 1
    run(edited(SHORT, {r.STEP: ""}), record=folder)
    result = gradwatch.compare(folder, folder)
    assert (result.unit, result.common) == ("backward pass", 4)


def test_a_bad_folder_is_refused_and_left_alone(tmp_path):
    (tmp_path / "rank0.gwrec").write_text("mine")
    for folder, complaint in (
        (tmp_path, "is not a record"),
        (tmp_path / "rank0.gwrec", "not a folder"),
        (True, "name"),
    ):
        with pytest.raises(gradwatch.UsageError, match=complaint):
            gradwatch.watch(record=folder)
    assert (tmp_path / "rank0.gwrec").read_text() == "mine"


def test_a_file_that_is_cut_off_anywhere_gives_its_whole_steps(record):
    whole, path = record(SHORT), Path(record(SHORT), "rank0.gwrec")
    data, starts = path.read_bytes(), RecordFile(path).updates
    for length, steps in ((len(data) - 1, 4), (starts[3] + 100, 3), (starts[2] + 5, 2), (starts[1], 1)):
        path.write_bytes(data[:length])
        result = gradwatch.compare(whole, path.parent)
        assert (result.status, result.common, result.runs[1].ending) == (4, steps, "killed")
    for length, complaint in ((starts[0], "no step in common"), (30, "holds no record"), (0, "holds no record")):
        path.write_bytes(data[:length])
        with pytest.raises(gradwatch.UsageError, match=complaint):
            gradwatch.compare(whole, path.parent)


def test_a_changed_byte_is_refused(record):
    path = Path(record(SHORT), "rank0.gwrec")
    data = path.read_bytes()
    places = {3: "not a gradwatch record", len(fmt.MAGIC) + 1: "upgrade gradwatch"}
    places |= dict.fromkeys([RecordFile(path).updates[1] + 3, *range(40, len(data), 997)], "damaged")
    for place, complaint in places.items():
        path.write_bytes(data[:place] + bytes([data[place] ^ 64]) + data[place + 1 :])
        with pytest.raises(gradwatch.ReportError, match=complaint):
            gradwatch.compare("a", "a")


@pytest.mark.parametrize("change", [{"weights": b""}, {"tensors": [99] * 6}, {"grad_rows": [-1] * 6}, {"calls": b"?"}])
def test_a_step_that_contradicts_itself_is_refused(record, change):
    other, file = record(edited(SHORT, {"(x).f": "(2 * x).f"})), RecordFile(Path(record(SHORT), "rank0.gwrec"))
    steps = [file.step(position) for position in file.passes + file.updates]
    writer = Writer("b", file.header)
    writer.publish()
    for step in steps:
        writer.append(msgspec.structs.replace(step, **change) if step.is_update else step)
    with pytest.raises(gradwatch.ReportError, match="damaged"):
        gradwatch.compare(other, "b")


def test_a_full_disk_ends_the_record_and_not_the_run(record, run, monkeypatch, capfd):
    whole, append = record(edited(MLP)), Writer.append

    def fill_up(writer, frame):
        append(writer, frame)
        if os.path.getsize("full/rank0.gwrec") > 30_000:
            os.truncate("full/rank0.gwrec", 30_000)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Writer, "append", fill_up)
    assert run(edited(MLP), record="full", quiet=False).report.updates == 12
    assert capfd.readouterr().err.count("No space left on device; training goes on") == 1
    result = gradwatch.compare(whole, "full")
    assert result.status == 4 and "`full` was killed, or its record cut off" in str(result)
    assert 1 < result.common < 12


def test_a_run_that_sigterm_ended_is_not_judged_in_full(record, tmp_path):
    write(tmp_path, edited(SHORT, r.at(3, "import signal; signal.raise_signal(signal.SIGTERM)")))
    assert command(tmp_path, "run", "--record", "ended", "train.py").returncode == -signal.SIGTERM
    result = gradwatch.compare(record(SHORT), "ended")
    assert result.unjudged == ("`ended` was killed, or its record cut off, after 2 updates",)


def test_children_replace_an_earlier_record_only_once_they_update(tmp_path):
    text = """
        import multiprocessing, sys, torch
        def train():
            w = torch.ones(3, requires_grad=True)
            w.sum().backward()
            assert sys.argv[2] == "well"
            torch.optim.SGD([w], lr=0.1).step()
        children = [multiprocessing.get_context("fork").Process(target=train) for _ in range(int(sys.argv[1]))]
        [child.start() for child in children], [child.join() for child in children]
    """
    write(tmp_path, text)

    def files(*arguments):
        command(tmp_path, "run", "--record", "r", "train.py", *arguments)
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "r").iterdir()}

    earlier = files("2", "well")
    assert len(earlier) == 3 and files("1", "badly") == earlier
    assert sorted(files("1", "well")) == ["rank0-process1.gwrec", "rank0.gwrec"]
