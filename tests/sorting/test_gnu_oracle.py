"""`shuttle sort` against GNU sort, on generated flags and data.

Set SHUTTLE_TEST_EXAMPLES to try more. A failure names its seed.
"""

import os
from collections.abc import Callable
from pathlib import Path
from random import Random

import pytest

from shuttle.cli.main import run
from tests.sorting.keys.samples import Case, gnu_sort, needs_gnu_sort

pytestmark = needs_gnu_sort

EXAMPLES = int(os.environ.get("SHUTTLE_TEST_EXAMPLES", "300"))


class Example:
    """Flags and up to four input files, some empty and some with no final terminator."""

    def __init__(self, seed: int, folder: Path) -> None:
        self.random = random = Random(seed)
        self.seed = seed
        case = Case(random, zero_terminated=random.random() < 0.2)
        self.terminator = case.terminator
        make_lines: Callable[[int], list[bytes]] = case.lines
        if random.random() < 0.3:
            # Whole lines, as bytes or as integers, have fast paths that keys seldom reach.
            case.keys, case.letters = [], random.choice(["", "r", "n", "nr"])
            make_lines = self._integers if "n" in case.letters else case.lines
        self.flags = case.flags + random.choice([[], [], ["-s"], ["-u"], ["-su"]])
        self.files = [folder / f"in{index}" for index in range(random.choice([1, 1, 2, 4]))]
        for file in self.files:
            self.write(file, make_lines(random.choice([0, 1, 2, 20, 200, 200])))

    def _integers(self, count: int) -> list[bytes]:
        bound = self.random.choice([3, 10_000, 2**32, 2**63, 2**64])
        least = self.random.choice([0, -bound])
        lines = [b"%d" % self.random.randrange(least, bound) for _ in range(count)]
        if lines and self.random.random() < 0.4:
            odd = [b"", b"-0", b"02", b"+1", b" 1", b"1.0", b"1\r", b"-", b"%d" % -(2**63)]
            lines[self.random.randrange(count)] = self.random.choice(odd)
        return lines

    def write(self, file: Path, lines: list[bytes]) -> None:
        data = b"".join(line + self.terminator for line in lines)
        file.write_bytes(data[:-1] if self.random.random() < 0.3 else data)

    def sort_files(self, swap: bool = False) -> None:
        """Put each file in order, and then perhaps swap two of its lines."""
        for file in self.files:
            lines = gnu_sort([*self.flags, str(file)]).stdout.split(self.terminator)[:-1]
            if swap and len(lines) > 1:
                row = self.random.randrange(len(lines) - 1)
                lines[row : row + 2] = lines[row + 1], lines[row + self.random.randrange(2)]
            self.write(file, lines)


@pytest.fixture
def compare(capsysbinary, tmp_path):
    def compare(example: Example, shared: list[str], ours: list[str]) -> None:
        arguments = [*example.flags, *shared, *map(str, example.files)]
        expected = gnu_sort(arguments)
        # Left to itself, shuttle reads one line of integers as numbers to sort.
        status = run(["sort", "--format=lines", *ours, *arguments])
        out, err = capsysbinary.readouterr()
        if "-o" in ours and not status:
            out = Path(ours[ours.index("-o") + 1]).read_bytes()
        context = f"seed {example.seed}: {ours + arguments}"
        assert status == expected.returncode, (context, err)
        assert out.split(example.terminator) == expected.stdout.split(example.terminator), context
        # GNU sort ends this message as it ends lines, even with NUL.
        message = expected.stderr.replace(b"sort: ", b"shuttle: ", 1)
        assert err[:-1] == message[:-1], context

    return compare


def test_a_sort_in_one_chunk_gives_what_gnu_sort_gives(compare, tmp_path):
    for seed in range(EXAMPLES):
        compare(Example(seed, tmp_path), [], [])


@pytest.mark.parametrize("to_file", [True, False])
def test_a_sort_in_tiny_chunks_gives_what_gnu_sort_gives(compare, tmp_path, to_file):
    for seed in range(to_file, EXAMPLES // 5, 2):
        example = Example(seed, tmp_path)
        size = sum(file.stat().st_size for file in example.files)
        ours = [
            f"--chunk-size={size // example.random.choice([2, 5, 12]) + 1}",
            f"--parallel={example.random.choice([1, 2, 5])}",
            *example.random.choice([[], ["--batch-size=2"], ["--batch-size=3"]]),
            *["-T", str(tmp_path)],
            *(["-o", str(tmp_path / "out")] if to_file else []),
        ]
        compare(example, [], ours)


@pytest.mark.parametrize("sorted_inputs", [True, False])
def test_a_merge_gives_what_gnu_sort_gives(compare, tmp_path, sorted_inputs):
    for seed in range(EXAMPLES // 2):
        example = Example(seed, tmp_path)
        if sorted_inputs:
            example.sort_files()
        compare(example, ["-m"], example.random.choice([[], ["-S1"]]))


def test_a_check_finds_the_disorder_that_gnu_sort_finds(compare, tmp_path):
    for seed in range(EXAMPLES):
        example = Example(seed, tmp_path)
        del example.files[1:]
        example.sort_files(swap=seed % 3 > 0)
        compare(example, [example.random.choice(["-c", "-c", "-C"])], [])
