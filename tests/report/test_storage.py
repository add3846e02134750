import io
import json
import os
import random
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
import samples
from samples import sarif

import gradwatch
from gradwatch.model.errors import ReportError
from gradwatch.model.report import Location, Parameter
from gradwatch.report import storage
from gradwatch.report.file_kinds import may_replace
from gradwatch.report.markup import document as html_document
from gradwatch.report.merge import merge
from gradwatch.report.page import page

FORMAT_SAMPLE = Path(__file__).parents[1] / "report-v2.json"


def sample():
    course = {"history": ((1, 2.0, 0.5),), "steps": (1,), "nonfinite_steps": ((4, 4),)}
    rows = [Parameter("model.weight", (1, 2), "nonfinite", "optimizer", 0.002, **course)]
    return samples.report(history=samples.history(), parameters=rows)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return len(whole) == len(part) and all(map(holds, whole, part)) if isinstance(part, list) else whole == part


def test_the_format_has_only_gained_members(tmp_path):
    sample().save(tmp_path / "out.json")
    assert holds(json.loads((tmp_path / "out.json").read_text()), json.loads(FORMAT_SAMPLE.read_text()))
    assert gradwatch.load(FORMAT_SAMPLE) == sample()


def test_format_1_opens_whole():
    assert gradwatch.load(FORMAT_SAMPLE.with_name("report-v1.json")) == samples.report(version=1)


def test_any_text_survives_a_round_trip(tmp_path):
    report = samples.hostile_report()
    report.findings.append(samples.finding(message='\\"' + "[{" * 100 + "\\", help="é 中"))
    report.save(tmp_path / "out.json")
    assert gradwatch.load(tmp_path / "out.json") == report


def test_msgspec_refuses_lone_surrogates():
    """Reports and baselines go through `json` for this reason alone."""
    with pytest.raises(UnicodeEncodeError):
        msgspec.json.encode("\udc80")
    with pytest.raises(msgspec.DecodeError):
        msgspec.json.decode(rb'{"skipped": "\udc80"}', type=msgspec.defstruct("NoFields", []))


def test_a_report_with_an_undecodable_path_opens_whole_and_may_be_replaced(tmp_path):
    report = samples.report(findings=[samples.finding(location=Location("/project/\udc80.py", 1, "# \udcff"))])
    report.save(tmp_path / "out.json")
    assert rb"/project/\udc80.py" in (tmp_path / "out.json").read_bytes()
    assert gradwatch.load(tmp_path / "out.json") == report
    assert may_replace(str(tmp_path / "out.json"), "json", "report")


def test_a_lone_surrogate_in_any_text_is_spelt_out_on_the_page_and_in_sarif(tmp_path):
    document, loaded = json.loads(storage.as_json(sample())), 0
    for node, key in list(slots(document)):
        if not isinstance(original := node[key], str):
            continue
        node[key] = original + "\udc80"
        (tmp_path / "odd.json").write_text(json.dumps(document))
        node[key] = original
        try:
            report = gradwatch.load(tmp_path / "odd.json")
        except ReportError:  # the field is one of a few fixed words
            continue
        loaded += 1
        assert (page(report) + sarif(report)).encode()
    assert loaded > 30


def test_the_data_of_a_page_may_hold_numpy_floats():
    assert '{"lr":0.25}' in html_document("", "", {"lr": np.float64(0.25)}, ())


def test_saving_follows_a_link_and_leaves_nothing_else_behind(tmp_path):
    (tmp_path / "latest.json").symlink_to("run.json")
    samples.report().save(tmp_path / "latest.json")
    assert (tmp_path / "latest.json").is_symlink()
    assert sorted(os.listdir(tmp_path)) == ["latest.json", "run.json"]


def test_a_failed_write_keeps_the_old_report(tmp_path):
    samples.report().save(tmp_path / "out.json")
    code = """
import resource, gradwatch
report = gradwatch.load("out.json")
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
report.save("out.json")
"""
    assert "File too large: 'out.json'" in samples.python(tmp_path, "-B", "-c", code).stderr
    assert gradwatch.load(tmp_path / "out.json") == samples.report()
    assert os.listdir(tmp_path) == ["out.json"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 2,\n', '"version": 3,\n', "newer.*upgrade"),
        ('"findings"', '"results"', "not a gradwatch report"),
        ('"exception": ""\n}', '"exception": "', "truncated"),
        ("1.5", "NaN", "NaN"),
        ("1.5", "1e999", "1e999 is not a finite number"),
        ('"line": 12', f'"line": {2**64}', "not a 64-bit integer"),
        ('"line": 12', '"line": true', r"Expected `int`, got `bool`.*findings\[0\].location.line"),
        ('"error"', '"fatal"', r"'fatal'.*findings\[0\].severity"),
        ('"rule"', '"name"', r"missing required field `rule`.*findings\[0\]"),
        pytest.param("1.5", "[" * 100_000, "deeper than the limit of 32", id="deep"),
    ],
)
def test_damage_is_named(tmp_path, old, new, complaint):
    (tmp_path / "bad.json").write_text(FORMAT_SAMPLE.read_text().replace(old, new, 1))
    with pytest.raises(ReportError, match=f"bad.json: .*{complaint}"):
        gradwatch.load(tmp_path / "bad.json")


def test_a_huge_file_is_refused(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(storage.MAX_BYTES + 1)
    with pytest.raises(ReportError, match="larger than the limit"):
        gradwatch.load(tmp_path / "huge.json")


def test_unknown_members_are_passed_over(tmp_path):
    (tmp_path / "out.json").write_text(FORMAT_SAMPLE.read_text().replace('"rule"', '"later": [1], "rule"'))
    assert gradwatch.load(tmp_path / "out.json") == sample()


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def mutate(generator, data):
    if generator.random() < 0.3:
        start = generator.randrange(len(data))
        return data[:start] + generator.randbytes(generator.randrange(3)) + data[start + generator.randrange(9) :]
    document = json.loads(data)
    node, key = generator.choice(list(slots(document)))
    odd = [None, True, -1, 0, 2**63, 10**30, 0.5, "", "\x00\ud800", "a" * 300, [], [[]], [-3, 2**62], {}, {"a": 1}]
    if generator.random() < 0.2:
        del node[key]
    else:
        node[key] = generator.choice(odd)
    return json.dumps(document).encode()


def test_fuzzed_files_are_refused_or_load_and_display(tmp_path):
    generator, data, loaded = random.Random(0), FORMAT_SAMPLE.read_bytes(), 0
    for _ in range(2000):
        (tmp_path / "fuzz.json").write_bytes(mutate(generator, data))
        try:
            report = merge([gradwatch.load(tmp_path / "fuzz.json")])
        except ReportError:
            continue
        loaded += 1
        text = io.StringIO()
        report.print(tensors=True, file=text)
        assert (text.getvalue() + page(report) + sarif(report)).encode()
    assert 100 < loaded < 1000


def test_loading_a_small_file_takes_little_memory():
    gradwatch.load(FORMAT_SAMPLE)  # whatever it imports
    tracemalloc.start()
    try:
        gradwatch.load(FORMAT_SAMPLE)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_a_full_disk_changes_none_of_several_files(tmp_path):
    paths = [samples.write(tmp_path, "old", name) for name in ("small.py", "large.py")]
    code = """
import resource
from gradwatch.report.storage import replace_files
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
replace_files({"small.py": b"new", "large.py": b"new" * 100})
"""
    assert "File too large: 'large.py'" in samples.python(tmp_path, "-B", "-c", code).stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(paths, "old")
