import io
import os
import re
import subprocess
import sys
from pathlib import Path

import samples

from gradwatch.report.announce import Announcer, live_line

RANK = """
import sys, samples
from gradwatch.report import announce

rank, announce.WAIT_S = int(sys.argv[1]), float(sys.argv[2])
findings = [samples.finding(), *[samples.finding(rule="dead-grad")] * rank]
report = samples.report(findings=findings, ranks=(rank,), world_size=2)
announcer = announce.Announcer(quiet=False)
print("ready", flush=True)
input()
announcer.finding(findings[0], report)
announcer.final(report)
"""


def speak(quiet=False):
    announcer = Announcer(quiet=quiet)
    announcer.finding(samples.finding(), samples.report())
    announcer.final(samples.report())


def job(folder, ranks, wait):
    """Run the ranks to their end, in this order, and return what each printed."""
    env = samples.environment(TMPDIR=str(folder), PYTHONPATH=str(Path(samples.__file__).parent))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    commands = [[sys.executable, "-c", RANK, str(rank), str(wait)] for rank in ranks]
    processes = [subprocess.Popen(words, env=env, text=True, **pipes) for words in commands]
    assert all(process.stdout.readline() == "ready\n" for process in processes)
    return [process.communicate("\n", timeout=60)[1] for process in processes]


def test_a_line_and_then_the_report_go_to_stderr(capsys):
    speak()
    out, err = capsys.readouterr()
    assert out == ""
    line = f"gradwatch: train.py:12: error[stale-grad]: {samples.finding().message} (step 2)\n"
    assert err.replace("\n  ", " ").startswith(line)
    assert "help: " in err


def test_the_line_of_a_sampled_finding_claims_no_first_step():
    line = live_line(samples.finding(first_step=2537, last_well=2500), samples.report())
    assert line.endswith("(began between steps 2,501 and 2,537)\n")


def test_quiet_prints_nothing(capsys):
    speak(quiet=True)
    assert capsys.readouterr() == ("", "")


def test_a_closed_or_missing_stderr_is_no_trouble(monkeypatch, capsys):
    closed = io.StringIO()
    closed.close()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stderr", stream)
        speak()
    assert capsys.readouterr().out == ""


def test_ranks_share_one_line_for_each_finding_and_one_table(tmp_path):
    second, first = job(tmp_path, [1, 0], wait=60)
    assert re.findall(r"error\S+", second) == ["error[stale-grad]:", "error[dead-grad]:"]
    assert "gradwatch: train.py" not in first
    assert "5 times, on ranks 0, 1" in first
    assert "5 times, on rank 1" in first
    assert os.listdir(tmp_path) == []


def test_rank_0_does_not_wait_for_ever_and_a_late_rank_still_speaks(tmp_path):
    first, late = job(tmp_path, [0, 1], wait=0.1)
    assert "on rank 0 of 2" in " ".join(first.split())
    assert "error[dead-grad]" in late
    assert "severity" not in late
