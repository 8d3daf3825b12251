import itertools

import pytest

import shuttle


@pytest.fixture
def write(tmp_path):
    """Writes an input file, and gives its path."""
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / (name or f"input-{next(numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def sort(tmp_path, write):
    """Sorts paths or contents, and gives the output. `sort.report` is the last report."""

    def sort(*inputs, **options):
        paths = [write(each) if isinstance(each, bytes | str) else each for each in inputs]
        sort.report = shuttle.sort(paths, tmp_path / "output", **options)
        return (tmp_path / "output").read_bytes()

    return sort
