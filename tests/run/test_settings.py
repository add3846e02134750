import pytest

import gradwatch
from gradwatch.model.errors import UsageError
from gradwatch.run import watcher
from gradwatch.run.settings import Settings, resolve

TOML = '[tool.gradwatch]\nstrict = true\nfail-on = "warning"\nignore = ["dead-grad", "missing-grad:grid[0, 1]"]\n'
CFG = "[gradwatch]\nstrict = yes\nfail_on = warning  # in CI\nignore =\n    dead-grad,\n    missing-grad:grid[0, 1]\n"
FROM_FILE = Settings(strict=True, ignore=("dead-grad", "missing-grad:grid[0, 1]"), fail_on="warning")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "src").mkdir()
    monkeypatch.chdir(tmp_path / "src")


def test_defaults():
    assert resolve() == Settings(strict=False, quiet=False, ignore=(), fail_on=None)


@pytest.mark.parametrize(("name", "text"), [("pyproject.toml", TOML), ("setup.cfg", CFG)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_file_is_found_above_the_working_folder(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert resolve() == FROM_FILE


def test_arguments_win_and_ignore_lists_add_up(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TOML)
    settings = resolve(strict=False, quiet=None, ignore=["stale-grad,dead-grad"], fail_on="error")
    assert settings == Settings(False, False, (*FROM_FILE.ignore, "stale-grad"), "error")


def test_nearest_file_with_a_section_wins(tmp_path):
    (tmp_path / "pyproject.toml").write_text(TOML)
    (tmp_path / "src/pyproject.toml").write_text('[project]\ndependencies = ["gradwatch"]\n')
    assert resolve() == FROM_FILE
    (tmp_path / "src/setup.cfg").write_text("[DEFAULT]\nother = 1\n[gradwatch]\nquiet = true\n")
    assert resolve() == Settings(quiet=True)


def test_a_broken_file_that_is_not_about_gradwatch_is_passed_over(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[[[")
    assert resolve() == Settings()


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("pyproject.toml", "[tool.gradwatch]\nstrikt = true", "'strikt'; did you mean 'strict'"),
        ("pyproject.toml", '[tool.gradwatch]\nignore = ["stale_grad:w"]', "did you mean 'stale-grad'"),
        ("pyproject.toml", '[tool.gradwatch]\nquiet = "no"', "true or false"),
        ("pyproject.toml", "[tool.gradwatch]\nignore = [3]", "rule names"),
        ("pyproject.toml", '[tool.gradwatch]\nignore = "dead-grad:"', "no tensor"),
        ("pyproject.toml", "[tool]\ngradwatch = 1", "must be a table"),
        ("pyproject.toml", "[tool.gradwatch\n", "line 1"),
        ("setup.cfg", "[gradwatch]\nfail-on = info", "'error', 'warning' or 'note'"),
        ("pyproject.toml", "[tool.gradwatch]\nbaseline = true", "a file's name"),
        ("setup.cfg", "[gradwatch]\nstrict\n", "line 2"),
        ("pyproject.toml", "[tool.GradWatch]\nstrict = true", r"\[tool.GradWatch\] is not read; write \[tool.gradw"),
        ("pyproject.toml", "[tool:gradwatch]\nstrict = true", r"write \[tool.gradwatch\]"),
        ("pyproject.toml", "[tools.grad-watch]\nstrict = true", r"write \[tool.gradwatch\]"),
        ("pyproject.toml", "[gradwatch]\nstrict = true", r"write \[tool.gradwatch\]"),
        ("setup.cfg", "[tool:gradwatch]\nstrict = true", r"write \[gradwatch\]"),
        ("setup.cfg", "[gradwatch]\n[GRADWATCH]\nstrict = true", r"write \[gradwatch\]"),
        ("setup.cfg", "[ gradwatch ]\nstrict = true", r"write \[gradwatch\]"),
        ("setup.cfg", "[metadata]\nname = a\n  [gradwatch]\n  strict = true", "at the start of a line"),
        ("setup.cfg", "[gradwatch]\nignore = dead-grad stale-grad", "put a comma between rules"),
        ("setup.cfg", "[gradwatch]\nignore = dead-grad:*.bias stale-grad:w", "put a comma between rules"),
    ],
)
def test_mistakes_get_one_line_that_names_the_file(tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=complaint) as caught:
        resolve()
    assert str(tmp_path / name) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_one_rule_may_be_given_as_a_string():
    assert resolve(ignore="stale-grad").ignore == ("stale-grad",)


@pytest.mark.parametrize(
    ("entry", "tensor", "is_ignored"),
    [
        ("missing-grad", None, True),
        ("missing-grad", "w", True),
        ("dead-grad", "w", False),
        ("missing-grad:*.pooler.*", "bert.pooler.dense.bias", True),
        ("missing-grad:*.pooler.*", "bert.encoder.bias", False),
        ("missing-grad:*.pooler.*", None, False),
        ("missing-grad:params['a:b']", "params['a:b']", True),
        ("missing-grad:layers[0].*", "layers[0].weight", True),
        ("missing-grad:layers[0].*", "layers0.weight", False),
        ("missing-grad:w?", "w1", True),
        ("missing-grad:w", "w1", False),
    ],
)
def test_ignores(entry, tensor, is_ignored):
    assert resolve(ignore=[entry]).ignores("missing-grad", tensor) is is_ignored


def test_thorough_comes_from_the_file_or_the_argument(tmp_path):
    assert not resolve().thorough
    (tmp_path / "setup.cfg").write_text("[gradwatch]\nthorough = on\n")
    for given, is_thorough in ((None, True), (False, False)):
        with gradwatch.watch(quiet=True, thorough=given):
            assert watcher.running()[-1].settings.thorough is is_thorough


@pytest.mark.parametrize(("name", "text"), [("pyproject.toml", TOML), ("setup.cfg", CFG)])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_refused(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text + "# café" * (encoding == "cp1252"), encoding=encoding)
    with pytest.raises(UsageError, match=f"{name}: .*save the file as UTF-8"):
        resolve()


def test_other_mentions_of_gradwatch_are_no_near_miss(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.tox]\ncommands = [\n  ["gradwatch"]\n]\n[tool.gradwatcher]\n')
    (tmp_path / "setup.cfg").write_text("[mypy-gradwatch.*]\n# [tool:gradwatch]\n")
    assert resolve() == Settings()


@pytest.mark.parametrize(
    ("other", "lines"), [(CFG, 1), ("[gradwatch]\nbroken", 1), ("[metadata]\nname = gradwatch", 0)]
)
def test_one_line_says_that_pyproject_wins(tmp_path, capfd, other, lines):
    (tmp_path / "pyproject.toml").write_text("[tool.gradwatch]\nthorough = true\n")
    (tmp_path / "setup.cfg").write_text(other)
    assert resolve() == Settings(thorough=True)
    sentence = f"gradwatch: the settings in {tmp_path / 'pyproject.toml'} apply, and those in setup.cfg are not read\n"
    for quiet, count in ((True, 0), (False, lines), (False, 0)):
        with gradwatch.watch(quiet=quiet):
            assert capfd.readouterr().err.count(sentence) == count


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "{a = " * 5000 + "1" + "}" * 5000], ids=["list", "table"])
def test_a_deeply_nested_file_is_refused(tmp_path, value):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradwatch]\nignore = {value}\n")
    with pytest.raises(UsageError, match=r"pyproject\.toml: it nests too deeply"):
        resolve()


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[ {} ]]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a.", '"a.b" . ', "'a'."])
def test_a_long_dotted_key_is_refused_at_once(tmp_path, form, part):
    path = tmp_path / "pyproject.toml"
    path.write_text("[tool.gradwatch]\nquiet = true\n[other]\n" + form.format(part * 20_000 + "z"))
    with pytest.raises(UsageError, match="line 4 has a dotted key of more than 32 parts"):
        resolve(folder=tmp_path)
    path.write_text(f"[tool.gradwatch]\nquiet = true\n[other]\ntext = '{'a.' * 99}'\n" + form.format(part * 31 + "z"))
    assert resolve(folder=tmp_path).quiet
