"""How a dry run ends: by itself, by a signal, or with its parent."""

import os
import signal

import pytest
from dry import prepare, same_as_plain, snapshot, start

pytestmark = pytest.mark.parametrize("forks", [True, False])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("", 0), ("raise SystemExit(7)", 7), ("raise KeyboardInterrupt", -2), ("os.kill(os.getpid(), 9)", -9)],
)
def test_the_child_ends_as_python_does(folder, forks, ending, status):
    text = f"""
        import atexit, os, threading
        class Last:
            def __del__(self):
                print("destructor")
        last = Last()
        os.remove("old.txt"), os.mkdir("out"), open("new", "w")
        atexit.register(print, "exit handler")
        threading.Timer(0.1, print, ["thread"]).start()
        {ending}
    """
    same_as_plain(folder, text, status=status, forks=forks)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_arrives_once(folder, forks, send, number):
    text = f"""
        import signal, time
        count = []
        signal.signal({int(number)}, lambda *_: count.append(1))
        print(flush=True)
        while not count:
            time.sleep(0.01)
        time.sleep(0.4)
        print(len(count))
    """
    prepare(folder, text)
    with start(folder, forks=forks, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
        assert process.communicate(timeout=30) == ("1\nstatus 0\n", "")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_parent_leaves_no_child_and_no_trace(folder, forks, send):
    text = """
        import os, shutil, time
        open("old.txt", "w"), open("new", "w"), shutil.rmtree("data"), os.mkdir("out"), open("out/new", "w")
        print(flush=True)
        time.sleep(100)
    """
    prepare(folder, text)
    before = snapshot(folder)
    with start(folder, forks=forks, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, signal.SIGKILL)
        process.communicate(timeout=30)  # It returns once every process has let go of the pipes.
    assert snapshot(folder) == before and os.listdir(folder.with_name("temporary")) == []
