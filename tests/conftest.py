import itertools
import os
import textwrap

import programs
import pytest

os.environ["GRADWATCH_TESTING"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def run(tmp_path):
    """Runs a program's text under a watch, in this process."""
    numbers = itertools.count()

    def run_text(*parts, **options):
        path = tmp_path / f"program{next(numbers)}.py"
        path.write_text("\n".join(textwrap.dedent(part) for part in parts), encoding="utf-8")
        return programs.run(path, **options)

    return run_text
