"""`gradwatch run` in one process, held against plain `python`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
import samples
from samples import LOOP, command, python, write

from gradwatch import load

pytestmark = pytest.mark.slow

NOTHING_SEEN = "no backward pass was seen, so nothing was checked"
SURROUNDINGS = """
import sys, __main__
print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
print(sorted(globals()), vars(__main__) is globals(), type(__builtins__))
"""
ENDINGS = {
    "plain": "pass",
    "status": "raise SystemExit(7)",
    "message": "raise SystemExit('no data')",
    "syntax": "def broken(:",
    "chained": "try:\n    1 / 0\nexcept Exception as error:\n    raise KeyError('k') from error",
    "ctrl-c": "import signal\nprint('buffered')\nsignal.raise_signal(signal.SIGINT)",
    "excepthook": "import sys\nsys.excepthook = lambda *a: print('hook', a[1])\n1 / 0",
    "broken-excepthook": "import sys\nsys.excepthook = lambda *a: [][0]\n1 / 0",
    "late-work": """
        import atexit, threading
        atexit.register(print, "handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    """,
    "fork": """
        import os, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 counts the thread that waits for SIGTERM
        if pid := os.fork():
            print(os.waitpid(pid, 0)[1])
        else:
            raise SystemExit(4)
    """,
    "sigterm": "import signal\nprint('never flushed')\nsignal.raise_signal(signal.SIGTERM)",
    "own-sigterm": """
        import signal
        print(signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGTERM, lambda *a: print("saving")))
        signal.raise_signal(signal.SIGTERM)
        print("carrying on", flush=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    """,
    "blocked-sigterm": """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.2)
        print(signal.sigpending(), signal.sigwait([signal.SIGTERM]), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        print("saved", flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        print("never", flush=True)
    """,
    # A second lock of a mutex blocks in C as a collective operation does, and no signal interrupts it.
    "sigterm-while-blocked": """
        import ctypes, os, signal, threading
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_init(mutex, None)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        libc.pthread_mutex_lock(mutex)
    """,
}


def assert_same_as_python(folder, *words):
    plain, watched = python(folder, *words), command(folder, "run", "--json", "out.json", *words)
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    said = " ".join(watched.stderr.removeprefix(plain.stderr).split())
    assert watched.stderr.startswith(plain.stderr) and re.fullmatch(
        rf"gradwatch: (\w+Error at \S+:\d+; )?{NOTHING_SEEN}", said
    )
    assert load(folder / "out.json").complete


@pytest.mark.parametrize("target", ["./job/train.py", "-m job.train", "-m job", "job"])
def test_the_program_finds_itself_as_under_python(tmp_path, target):
    for name in ("job/train.py", "job/__main__.py"):
        write(tmp_path, SURROUNDINGS + "1 / 0", name)
    assert_same_as_python(tmp_path, *target.split(), "--json", "x", "--", "-h", "-m", "--s")


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_program_ends_as_under_python(tmp_path, ending):
    write(tmp_path, ENDINGS[ending])
    assert_same_as_python(tmp_path, "train.py")


def test_a_fault_is_reported_in_every_form_wherever_the_script_moves(tmp_path):
    write(tmp_path, LOOP + "import os\nos.mkdir('work')\nos.chdir('work')\ntrain(5, False)\nprint('done')")
    flags = "--json out.json --html out.html --sarif out.sarif --fail-on error --tensors"
    result = command(tmp_path, "run", *flags.split(), "train.py")
    assert (result.returncode, result.stdout) == (3, "done\n")
    [finding] = load(tmp_path / "out.json").findings
    assert finding.rule == "stale-grad"
    assert result.stderr.startswith(f"gradwatch: train.py:{finding.location.line}: error[stale-grad]")
    assert "_version" in result.stderr
    assert "error[stale-grad]" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "out.sarif").read_text())["runs"][0]["results"][0]["ruleId"] == "stale-grad"


def test_a_crash_in_backward_keeps_its_traceback_and_status_and_is_explained(tmp_path):
    write(
        tmp_path,
        "import torch\nw = torch.ones(1, requires_grad=True)\nloss = w.exp()\nloss.backward()\nloss.backward()",
    )
    plain, watched = python(tmp_path, "train.py"), command(tmp_path, "run", "--fail-on", "error", "train.py")
    assert watched.returncode == plain.returncode == 1
    assert plain.stderr in watched.stderr
    assert "error[freed-graph]" in watched.stderr


def test_flags_add_to_the_settings_file(tmp_path):
    write(tmp_path, LOOP + "train(5, False)")
    write(tmp_path, '[tool.gradwatch]\nquiet = true\nfail-on = "warning"', "pyproject.toml")
    result = command(tmp_path, "run", "--ignore", "stale-grad:model.*", "--json", "out.json", "train.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert load(tmp_path / "out.json").ignored == 1


def test_training_in_late_threads_and_exit_handlers_is_watched(tmp_path):
    late = """
import atexit, threading
atexit.register(train, 2, True)
threading.Thread(target=lambda: (threading.main_thread().join(), train(3, True))).start()
"""
    write(tmp_path, LOOP + late)
    assert "2 tensors and 5 updates;" in command(tmp_path, "run", "train.py").stderr


@pytest.mark.parametrize(
    "start",
    ["train(10**9, True)", "threading.Thread(target=train, args=(10**9, True)).start(); threading.Event().wait()"],
    ids=["main", "thread"],
)
def test_steps_stops_cleanly_even_if_a_thread_waits_for_ever(tmp_path, start):
    body = f"""
import threading
threading.Thread(target=threading.Event().wait).start()
try:
    {start}
except Exception:
    print("caught")
finally:
    print("cleaned up")
"""
    write(tmp_path, LOOP + body)
    result = command(tmp_path, "run", "--steps", "3", "train.py")
    assert (result.returncode, result.stdout) == (0, "cleaned up\n")
    checked = "no findings in 2 tensors and 3 updates"
    assert result.stderr.startswith(f"gradwatch: {checked}; 2 of 2 optimized tensors changed\n  loss ")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_a_whole_report(tmp_path, number):
    wait = "for _ in range(1200): time.sleep(0.1)"  # Python misses a signal that comes just as one long sleep begins
    write(tmp_path, LOOP + f"import time\ntrain(5, False)\nprint('ready', flush=True)\n{wait}")
    words = [sys.executable, "-m", "gradwatch", "run", "--json", "out.json", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(words, cwd=tmp_path, text=True, **pipes)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(number)
    _, stderr = process.communicate(timeout=60)
    report = load(tmp_path / "out.json")
    assert process.returncode == -number
    assert [finding.rule for finding in report.findings] == ["stale-grad"]
    assert report.complete == ("help:" in stderr) == (number != signal.SIGKILL)


def test_a_run_that_dies_at_once_does_not_leave_the_last_report(tmp_path):
    samples.report().save(tmp_path / "out.json")
    write(tmp_path, "import os\nos._exit(9)")
    assert command(tmp_path, "run", "--json", "out.json", "train.py").returncode == 9
    assert (load(tmp_path / "out.json").findings, load(tmp_path / "out.json").complete) == ([], False)


def test_a_disk_that_fills_up_does_not_end_training(tmp_path):
    fill = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))\n"
    write(tmp_path, LOOP + fill + "train(5, False)\nprint('done')")
    env = {"GRADWATCH_TESTING": "", "PYTHONDONTWRITEBYTECODE": "1"}
    result = command(tmp_path, "run", "--json", "out.json", "train.py", env=env)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "unchecked:" in result.stderr
    assert result.stderr.endswith("out.json: File too large\n")
    assert not load(tmp_path / "out.json").complete


@pytest.mark.parametrize("code", ["pass", "import sys; sys.stderr.close()", "import os; os.close(2)"])
def test_a_useless_stderr_changes_nothing(tmp_path, code):
    write(tmp_path, f"{code}\nprint('done')")
    reader, writer = os.pipe()
    os.close(reader)
    result = command(tmp_path, "run", "--json", "out.json", "train.py", stderr=writer)
    os.close(writer)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert load(tmp_path / "out.json").complete


def test_a_pipe_gets_the_final_report_alone(tmp_path):
    write(tmp_path, "pass")
    assert json.loads(command(tmp_path, "run", "--json", "/dev/stdout", "train.py", is_fresh=True).stdout)["complete"]
