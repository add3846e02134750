import pytest
import samples

from gradwatch.model.errors import ReportError
from gradwatch.model.report import Location
from gradwatch.report.merge import merge, merge_files
from gradwatch.report.report import Report


def rank(number, size=4, **changes):
    return samples.report(ranks=(number,), world_size=size, **changes)


def test_the_same_finding_is_given_once_with_its_ranks():
    own = samples.finding(rule="dead-grad")
    elsewhere = samples.finding(location=Location("/node2/train.py", 12), count=9)
    merged = merge(
        [rank(1, 3, findings=[samples.finding(), own]), rank(0, 3), rank(2, 3, findings=[elsewhere], root="/node2")]
    )
    assert [(f.rule, f.ranks, f.count) for f in merged.findings] == [
        ("stale-grad", (0, 1, 2), 9),
        ("dead-grad", (1,), 5),
    ]
    assert (merged.ranks, merged.updates, merged.tensor_count, len(merged.tensors)) == ((0, 1, 2), 6, 2, 1)
    assert merged.unchecked == ()


def test_processes_without_ranks_add_up():
    merged = merge([Report(), samples.report(), samples.report(complete=False)])
    assert (merged.updates, merged.findings[0].count, merged.complete) == (12, 10, False)
    assert (merged.root, merged.first_loss) == ("/project", 1.5)


def test_one_report_is_left_as_it_is():
    report = samples.report(findings=[samples.finding(), samples.finding(count=1)], tensors=[samples.cohort()] * 2)
    assert merge([report]) == report


def test_the_ledger_shows_the_rank_with_the_fault():
    merged = merge([rank(0, tensors=[samples.cohort(marks=())]), rank(1)])
    assert merged.tensors == [samples.cohort()]


def test_missing_ranks_are_named_until_they_arrive():
    partial = merge([rank(0, 8), rank(2, 8)])
    assert partial.unchecked == ("there is no report from ranks 1, 3-7",)
    assert merge([partial, *(rank(n, 8) for n in (1, 3, 4, 5, 6, 7))]).unchecked == ()


def test_a_damaged_file_is_named_and_the_others_are_kept(tmp_path):
    paths = [tmp_path / f"out.rank{n}.json" for n in range(1024)]
    for number, path in enumerate(paths):
        rank(number, 1024).save(path)
    paths[7].write_text("{")
    merged = merge_files(paths)
    assert len(merged.findings[0].ranks) == 1023
    assert merged.unchecked[0] == "there is no report from rank 7"
    assert "out.rank7.json: it is truncated" in merged.unchecked[1]
    with pytest.raises(ReportError, match="truncated"):
        merge_files([paths[7]])


def test_the_whole_has_the_script_of_any_process_and_crashed_if_one_did():
    merged = merge([rank(0), rank(1, script="train.py", crashed=True)])
    assert (merged.script, merged.crashed) == ("train.py", True)
    assert not merge([rank(0), rank(1)]).crashed


def test_one_failed_watch_fails_the_whole():
    assert merge([rank(0), rank(1, failed=True)]).failed
    assert not merge([rank(0), rank(1)]).failed


@pytest.mark.parametrize(
    ("seen", "merged"),
    [
        ([(40, 32), (36, 20)], (36, 20)),
        ([(30, None), (40, 0)], (30, 0)),
        ([(30, None), (90, 80)], (30, 29)),
        ([(30, None), (20, None)], (20, None)),
    ],
)
def test_all_was_last_well_when_it_was_on_every_rank(seen, merged):
    findings = [samples.finding(first_step=first, last_well=well) for first, well in seen]
    [found] = merge(rank(number, findings=[finding]) for number, finding in enumerate(findings)).findings
    assert (found.first_step, found.last_well) == merged


def test_an_ignore_is_unmatched_only_if_it_is_in_every_process():
    reports = [samples.report(unmatched=("dead-grad", "stale-grad")), samples.report(unmatched=("stale-grad",))]
    assert merge(reports).unmatched == ("stale-grad",)
