"""The files that are kept current while a run goes on."""

import samples

from gradwatch import load
from gradwatch.cli.outputs import Outputs


def test_a_child_updates_the_files_only_while_the_run_lasts(tmp_path):
    path, shared = tmp_path / "out.json", tmp_path / "shared"
    outputs = Outputs({"json": path}, None)
    shared.mkdir()
    outputs.update(samples.report(updates=1), while_exists=shared)
    assert load(path).updates == 1
    shared.rmdir()
    outputs.update(samples.report(updates=2), while_exists=shared)
    assert load(path).updates == 1
