import itertools

import pytest

import gradwatch


@pytest.fixture
def record(run, tmp_path, monkeypatch):
    """Records a program's text in this process, and gives the record's folder."""
    monkeypatch.chdir(tmp_path)
    names = itertools.chain("ab", map(str, itertools.count()))

    def record_text(text, **options):
        run(text, record=(name := next(names)), **options)
        return name

    return record_text


@pytest.fixture
def compared(record):
    return lambda one, other, **options: gradwatch.compare(record(one, **options), record(other, **options))
