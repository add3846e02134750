"""What a program sees of the files in a dry run, against what it sees under plain Python."""

import os

import pytest
from dry import dry, prepare, same_as_plain, snapshot, start

TOOLS = """\
import glob, io, os, pathlib, pickle, shutil, subprocess, sys, tarfile, tempfile, traceback
from pathlib import Path
def tree():
    for folder, folders, names in os.walk("."):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        print(folder, folders)
        for path in sorted(Path(folder, name) for name in names if name != "train.py"):
            print(" ", path, oct(path.lstat().st_mode), path.is_file() and path.read_bytes())
def attempt(line):
    try:
        print(line, "->", repr(eval(line)), flush=True)
    except Exception:
        traceback.print_exc(None if sys.version_info >= (3, 11) else 0, sys.stdout)  # 3.10 keeps a frame of ours
"""
CALLS = {
    "open": """
        [(file.name, file.mode, file.write("new"), file.close()) for file in [open("old.txt", "w")]]
        open("other.txt", "a").write("more"), open(b"data/a.txt", "r+b").write(b"A"), open("link.txt").read()
        open(Path("new.txt"), "x").name, io.open("linked/deep/../c.txt", mode="w", encoding="utf-8").write("c")
        os.write(os.open("data/deep/b.txt", os.O_RDWR), b"B"), io.FileIO("other.txt", "a").write(b"raw")
        open("new.txt", "a", opener=os.open).write("n"), open("/dev/null", "w").write("gone")
        isinstance(open("old.txt", "rb", 0), io.FileIO), pickle.loads(pickle.dumps(os.stat)) is os.stat
    """,
    "errors": """
        open("old.txt", "w").close()
        open("old.txt", "x")
        open("absent/new.txt", "w")
        open(Path("absent"))
        open("old.txt/a", "w")
        open("data", "w")
        open("old.txt", "wz")
        os.stat(b"absent")
        os.listdir("old.txt")
        os.mkdir("data")
        os.rmdir("data")
        os.rmdir("old.txt")
        os.remove("data")
        os.remove("absent")
        os.rename("absent", "new")
        os.rename("old.txt", "data")
        os.rename("data", "data/deep/in")
        os.replace(src="data/deep", dst="data")
        os.symlink("a", "old.txt")
        os.chmod("absent", 0o600)
        os.chdir("absent")
        os.readlink("old.txt")
        os.access("absent/a", os.R_OK), os.path.exists(""), os.path.exists("a\\0")
    """,
    "rename": """
        os.rename("old.txt", "moved.txt"), os.path.exists("old.txt"), os.path.lexists("link.txt")
        Path("draft").write_text("draft"), os.replace("draft", "other.txt"), os.rename("data", "backup")
        os.makedirs("data/deep"), Path("data/deep/b.txt").write_text("again"), shutil.move("moved.txt", "data")
        os.mkdir("fresh"), Path("fresh/f").write_text("f"), os.rename("fresh", "fresher")
        shutil.rmtree("backup"), os.rename("fresher", "backup"), os.rename("linked", "relinked")
    """,
    "remove": """
        shutil.rmtree("data"), os.path.isdir("linked"), Path("old.txt").unlink(), sorted(glob.glob("*.txt"))
        Path("data").write_text("now a file"), os.mkdir("old.txt"), os.chdir("old.txt"), os.getcwd()
        Path("in").write_text("in"), os.listdir(), subprocess.check_output(["cat", "in"]), os.chdir("..")
    """,
    "metadata": """
        os.chmod("old.txt", 0o600), os.truncate("other.txt", 2), Path("data/a.txt").touch()
        os.utime("data/deep/b.txt", (5, 5)), os.path.getmtime("linked/deep/b.txt"), os.path.getsize("other.txt")
        os.link("data/a.txt", "hard"), open("hard", "a").write("!"), os.remove("link.txt")
        os.symlink("other.txt", "link.txt"), os.path.realpath("link.txt"), Path("link.txt").write_text("through")
        os.mkdir("new"), os.symlink("../old.txt", "new/up"), Path("new/up").write_text("up")
    """,
    "shutil": """
        shutil.copy2("old.txt", "other.txt"), shutil.copytree("data", "copy"), Path("data/c.txt").write_text("c")
        shutil.copytree("data", "copy/deep", dirs_exist_ok=True), shutil.copytree("copy", "data", dirs_exist_ok=True)
        sorted(map(str, Path().rglob("*.txt"))), sorted((entry.path, entry.is_dir()) for entry in os.scandir("data"))
        shutil.make_archive("all", "tar", "data") and None, tarfile.is_tarfile("all.tar"), os.remove("all.tar")
        [os.replace(tempfile.mkstemp(dir=folder)[1], "old.txt") for folder in (".", None)]
        tempfile.TemporaryFile(dir=".").write(b"a"), tempfile.NamedTemporaryFile(dir=".").close()
        tempfile.TemporaryDirectory(dir=".").cleanup()
    """,
    "imports": """
        Path("old.txt").rename("made.py") and Path("made.py").write_text("x = 1"), __import__("made").__file__
        Path("made.py").write_text("x = 22"), __import__("importlib").reload(sys.modules["made"]).x
        Path("data/bad.py").write_text("1 / 0"), __import__("data.bad")
        Path("data/worse.py").write_text("1 /"), __import__("data.worse")
        subprocess.check_output([sys.executable, "-c", "import made; print(made.x)"])
    """,
    "shell": """
        Path("job.sh").write_text("cat note"), Path("note").write_text("note")
        subprocess.check_output(["sh", "job.sh"])
        os.mkdir("out"), os.system("cat old.txt note > out/both"), subprocess.call(["cp", "both", "copy"], cwd="out")
    """,
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "project"


@pytest.mark.parametrize("name", CALLS)
def test_the_program_cannot_tell(folder, name):
    lines = [line.strip() for line in CALLS[name].strip().splitlines()]
    same_as_plain(folder, TOOLS + "".join(f"attempt({line!r})\n" for line in lines) + "tree()\n")


def test_one_line_says_what_was_held_back(folder):
    text = "import os, shutil\nopen('old.txt', 'w'), shutil.rmtree('data'), os.makedirs('out/a'), open('new', 'w')"
    text += "\nopen('passing', 'w'), os.remove('passing')"
    assert (
        same_as_plain(folder, text)
        == "gradwatch: this dry run held back changes to data, old.txt, and the new new, out\n"
    )
    assert same_as_plain(folder, "open('old.txt').read()") == ""


@pytest.mark.parametrize("forks", [True, False])
def test_children_share_the_view(folder, forks):
    text = """
        import multiprocessing, os, subprocess, sys, tempfile
        tempfile.tempdir = "/tmp"  # the test's own folder may be too deep for the fork server's socket
        def add(word):
            with open("old.txt", "a") as file:
                file.write(word)
        if __name__ == "__main__":
            for method in multiprocessing.get_all_start_methods():
                child = multiprocessing.get_context(method).Process(target=add, args=(method,))
                child.start(), child.join()
            code = "import os, sys, train; train.add('!'); print(os.environ.get('PYTHONPATH'), sys.path)"
            for env in (None, {}, {"PYTHONPATH": "data"}):
                subprocess.run([sys.executable, "-c", code], env=env)
            os.environ["PYTHONPATH"] = "linked"
            os.system(f'{sys.executable} -c "{code}"')
            del os.environ["PYTHONPATH"]
            os.system(f'{sys.executable} -c "{code}"')
            print(open("old.txt").read(), "torch" in sys.modules)
    """
    same_as_plain(folder, text, forks=forks)


def test_native_writers_work_in_a_new_folder(folder):
    text = """
        import os, socket, sqlite3
        os.makedirs("out/db")
        os.remove("old.txt")
        for name in ("out/db/runs.db", "runs.db", "old.txt"):
            database = sqlite3.connect(name)
            database.executescript("pragma journal_mode=wal; create table runs(loss); insert into runs values(1)")
            print(os.path.getsize(name), sqlite3.connect(name).execute("select * from runs").fetchall())
        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind("out/socket"), server.listen(), client.connect("out/socket")
    """
    same_as_plain(folder, text)


def test_another_jobs_files_stay(folder):
    prepare(
        folder, "import os\nos.mkdir('runs'), open('runs/mine', 'w'), open('best', 'w')\nprint(flush=True), input()"
    )
    with start(folder, stdin=-1) as process:
        process.stdout.readline()
        for name in ("runs/theirs", "best", "beside"):
            (folder / name).write_text("theirs")
        err = process.communicate("\n", timeout=30)[1]
    assert os.listdir(folder / "runs") == ["theirs"]
    assert (folder / "best").read_text() == (folder / "beside").read_text() == "theirs"
    assert err.endswith("another job wrote there: best, runs\n")


def test_caches_and_outputs_are_written_but_not_the_files_beside_them(folder):
    text = """
        import os, tempfile
        from gradwatch.report.storage import write_atomically
        os.environ["HF_HOME"] = "hub"
        os.makedirs("hub/model")
        for name in ("hub/model/weights", "data/rank0.gwrec", "data/a.txt", tempfile.gettempdir() + "/kept"):
            open(name, "w").write("new")
        write_atomically("out.json", "{}")
    """
    prepare(folder, text)
    (kept := folder.with_name("temporary") / "kept").parent.mkdir()
    kept.write_text("old")
    before = snapshot(folder)
    dry(folder, "out.json", "data", env={"XDG_CACHE_HOME": str(folder.parent / "project")})
    after = snapshot(folder)
    assert after.keys() - before.keys() == {"hub", "hub/model", "hub/model/weights", "data/rank0.gwrec", "out.json"}
    assert before.items() <= after.items() and kept.read_text() == "old"


def test_a_checkpoint_under_a_cache_root_is_protected(folder, tmp_path):
    cache = tmp_path / "cache"
    for name in ("project/model.pt", "datasets/mine.pt", "huggingface/refs"):
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_text("old")
    names = ("project/model.pt", "datasets/mine.pt", "huggingface/refs", "project/download")
    prepare(folder, f"for name in {names}:\n    open({str(cache)!r} + '/' + name, 'w').write('new')")
    dry(folder, env={"XDG_CACHE_HOME": str(cache)})
    assert [(cache / name).read_text() for name in names] == ["old", "old", "new", "new"]


@pytest.mark.parametrize("forks", [True, False])
def test_the_flags_of_python_are_kept_and_its_workers_stay_in_the_view(folder, forks):
    text = """
        import multiprocessing, os, sys
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=os.remove, args=("old.txt",))
            child.start(), child.join()
            print(sys.flags.optimize, sys.flags.ignore_environment, os.path.exists("old.txt"))
    """
    prepare(folder, text)
    assert dry(folder, forks=forks, flags=("-O", "-E"))[0] == "1 1 False\nstatus 0\n"
    assert (folder / "old.txt").exists()


def test_an_error_keeps_no_frame_alive(folder):
    text = """
        import gc, os, weakref
        gc.disable()
        def look():
            local = {1}
            os.remove("old.txt"), os.path.exists("old.txt"), os.path.exists("absent/file")
            return weakref.ref(local)
        print(look()())
    """
    same_as_plain(folder, text)
