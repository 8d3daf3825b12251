"""JSON Lines: one JSON value a line, sorted by the values at dotted paths."""

import codecs
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from shuttle.errors import InputError, UsageError
from shuttle.kernels.jit import Bytes, Offsets, Words
from shuttle.kernels.scratch import SLACK, Scratch
from shuttle.sizes import KIB, MIB
from shuttle.sorting.cells.column import ColumnFormat
from shuttle.sorting.cells.evidence import Evidence
from shuttle.sorting.cells.spec import CellType
from shuttle.sorting.chunks import LARGEST_RECORD, Framing, Loaded
from shuttle.sorting.formats.base import Opened, refuse_wide_text, without_byte_order_marks
from shuttle.sorting.formats.counts import count_name, only_keys, with_counts
from shuttle.sorting.formats.table import (
    Cells,
    Table,
    as_spelt,
    column_keys,
    count_keys,
    grouping_keys,
    matching,
    room_for_rows,
    unknown_column,
    with_spellings,
)
from shuttle.sorting.hive import widen_objects, with_folder_fields
from shuttle.sorting.inputs import MEMBER_BITS, Input
from shuttle.sorting.kernels import json as kernels
from shuttle.sorting.kernels.entries import Entries
from shuttle.sorting.keys.encode import KeyColumn
from shuttle.sorting.options import SortOptions

_PEEK = 256 * KIB
_PEEK_LINES = 200
_PLACE = 24  # bytes that say where a line is: see `_places`
_AFTER_OFFSETS = 1 << 62


@dataclass(frozen=True, kw_only=True)
class JsonLines(Table):
    """`known` are the paths in the first lines of `file`, for the message about an unknown one.

    With `-u`, the last keys are spellings: `spelt` has the earlier key that each is of. `files` are
    then the inputs' names, by which lines that lack a key stay apart and in order.
    """

    marks_strings = True

    ending: bytes
    known: tuple[str, ...]
    file: str
    spelt: tuple[int, ...] = ()
    files: tuple[str, ...] = ()

    @property
    def framing(self) -> Framing:
        return Framing(b"\n", closing=self.ending)

    def _widen(self, chunk: Loaded) -> Loaded:
        return widen_objects(chunk)

    def entries(self, chunk: Loaded, most: int, scratch: Scratch) -> Iterator[Entries]:
        keys = len(self.keys) - len(self.spelt)
        rows = room_for_rows(min(most, chunk.size), len(self.keys), scratch)
        paths = [key.column.encode(errors="surrogateescape") + b"." for key in self.keys[:keys]]
        walk = kernels.Walk(
            paths=Loaded.of(b"".join(paths)).data,
            path_starts=np.cumsum([0, *map(len, paths)]),
            stack=scratch.take("open values", kernels.LEVEL * kernels.DEEPEST, np.int64),
            text=scratch.take("values", keys * chunk.size, np.uint8),
            strings=scratch.take("strings", keys * rows.room, np.uint8),
            found=np.zeros(keys, np.uint8),
        )
        position = 0
        while position < chunk.size:
            count, blank, position, fault = kernels.find_values(
                chunk.data, position, chunk.size, walk, chunk.is_sample, rows
            )
            if fault:
                raise chunk.error(position, _problem(chunk, position, fault))
            chunk.evidence.blank_rows += blank
            if count:
                chunk.evidence.present |= {-1, *np.flatnonzero(walk.found).tolist()}
            columns = []
            for index, path in enumerate((*range(keys), *self.spelt)):
                own = slice(path * rows.room, None)
                cells = Cells(walk.text, rows.begins[own], rows.ends[own], walk.strings[own])
                columns.append(self._encode(chunk, index, cells, rows.starts, count, scratch))
            records, forms = Entries(chunk.data, rows.table, rows.starts, count, False), None
            if self.files:
                strings = walk.strings[: keys * rows.room].reshape(keys, -1)
                forms = self._forms(chunk, strings[: self.group_keys or keys, :count], rows.starts)
            if self.counted:
                firsts = range(0, keys * rows.room, rows.room)
                values = walk.text, rows.begins, rows.ends
                records = only_keys(records, values, firsts, self._glue, scratch, walk.strings)
            yield self._entries(records, columns, scratch, forms)

    def with_counts(self, entries: Entries, counts: Words, scratch: Scratch) -> Loaded:
        return with_counts(entries, counts, len(b"}" + self.ending), scratch)

    def of_counts(self) -> Self:
        keys, formats = count_keys(self._counted_names), (ColumnFormat.default(False),)
        return dataclasses.replace(
            self, unique=False, counted=False, keys=keys, column_formats=formats * len(keys)
        )

    @property
    def _counted_names(self) -> list[str]:
        names = [key.column for key in self.keys]
        return [*names, count_name(names)]

    @cached_property
    def _glue(self) -> list[bytes]:
        """What is around the keys' values in a line of `uniq --count`, less the count."""
        texts = [f",{json.dumps(name, ensure_ascii=False)}:" for name in self._counted_names]
        texts[0] = "{" + texts[0][1:]
        texts[-1] += "}" + self.ending.decode()
        return [text.encode(errors="surrogateescape") for text in texts]

    def _forms(self, chunk: Loaded, forms: Bytes, starts: Offsets) -> KeyColumn:
        """A key that says what repeats: which values are strings, and where any is absent."""
        keys, count = forms.shape
        if self.counted:  # there, what is absent is null
            forms = forms % kernels.ABSENT
        absent = forms == kernels.ABSENT
        lacking = absent.any(axis=0)
        edges = np.zeros(count + 1, np.int64)
        np.cumsum(keys + _PLACE * lacking, out=edges[1:])
        data = np.empty(edges[-1] + SLACK, np.uint8)
        for index, key in enumerate(self.keys[:keys]):
            by_value = key.type in (CellType.NUMBER, CellType.DATE)
            data[edges[:-1] + index] = absent[index] if by_value else forms[index]
        if lacking.any():
            places = (
                self._places(chunk, chunk.as_read(starts[:count][lacking]))
                .astype(">u8", order="C")
                .view(np.uint8)
            )
            data[edges[:-1][lacking, None] + keys + np.arange(_PLACE)] = places
        return KeyColumn(data, edges)

    def _places(self, chunk: Loaded, starts: Offsets) -> Offsets:
        """For each of `starts`, three numbers that order it in the input.

        They are its file's number, its offset and 0. In a later range of a compressed file, they
        are the file's number, that range's place after all offsets, and the offset in the range.
        """
        origins = [
            (each.position, self._numbers[each.name], *divmod(each.offset, 1 << MEMBER_BITS))
            for each in chunk.origins
        ]
        positions, numbers, members, offsets = np.array(origins or [(0, 0, 0, 0)]).T
        of = np.searchsorted(positions, starts, "right") - 1
        members, offsets = members[of], offsets[of] + starts - positions[of]
        second = np.where(members, _AFTER_OFFSETS + members, offsets)
        return np.column_stack([numbers[of], second, np.where(members, offsets, 0)])

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.files)}

    def settled(self, evidence: Evidence, final: bool) -> Self:
        for index, key in enumerate(self.keys[: len(self.keys) - len(self.spelt)]):
            if final and evidence.present and index not in evidence.present:
                raise unknown_column(key.column, self.known, self.file)
        return super().settled(evidence, final)


def check_lines(chunk: Loaded) -> None:
    """Refuse the first line that is neither blank nor one whole JSON value."""
    keyless = JsonLines(
        descending=False, unique=False, keys=(), column_formats=(), ending=b"\n", known=(), file=""
    )
    for _ in keyless.entries(dataclasses.replace(chunk, evidence=Evidence()), _PEEK, Scratch()):
        pass


def _problem(chunk: Loaded, position: int, fault: int) -> str:
    if fault == kernels.TOO_DEEP:
        return f"this JSON is nested deeper than the limit of {kernels.DEEPEST} levels"
    rest = chunk.data[position : min(position + 30, chunk.size)].tobytes().split(b"\n")[0].strip()
    where = f"at {rest.decode(errors='replace')!r}" if rest else "where the line ends"
    return f"broken JSON {where}; each line must hold one whole value"


def starts_as_json(file: Input) -> bool:
    """Whether a file that starts with `[` goes on as JSON, unlike `[INFO]` or `[id],[name]`."""
    return is_json_array(file) or _is_json(_top(file).partition("\n")[0])


def is_json_array(file: Input) -> bool:
    """Whether a file is one JSON array, rather than lines that each hold a value, or other text."""
    text = _top(file)
    if not text.startswith("["):
        return False
    line, _, rest = text.partition("\n")
    is_whole = file.end <= _PEEK
    if _is_json(line):
        # A lone line such as [1, 2] may well be a row, and [] holds nothing to sort.
        return is_whole and not rest.strip() and bool(re.match(r"\[\s*[\[{]", line))
    if is_whole:
        return _is_json(text)
    if rest and not re.fullmatch(r"\[.*[\[{,]\s*|\[\s*", line) and not re.match(r"\s*,", rest):
        return False
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:  # as it must, where the text was cut off
        is_cut = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
        return is_cut and (bool(rest) or _is_one_line(file))
    except RecursionError:
        return False
    return True


def _is_one_line(file: Input) -> bool:
    """Whether the first line is the last, as far as a line may go."""
    for at in range(0, LARGEST_RECORD, 16 * MIB):
        _, ending, rest = file.read(at, 16 * MIB + KIB).lstrip().partition(b"\n")
        if ending and rest.strip():
            return False
    return True


def refuse_json_array(file: Input) -> None:
    if is_json_array(file):
        raise InputError(
            f"{file.name} is a JSON array, and shuttle sorts JSON Lines, with one value a line; "
            "convert it with: jq -c '.[]'"
        )


def _top(file: Input) -> str:
    return file.read(0, _PEEK).decode("utf-8-sig", "replace").lstrip()


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def open_json_lines(options: SortOptions, inputs: Sequence[Input]) -> Opened:
    for each in inputs:
        start = each.read(0, 64)
        refuse_wide_text(each, start)
        if start.removeprefix(codecs.BOM_UTF8).lstrip()[:1] in b"[":
            refuse_json_array(each)
    if not options.by_specs:  # a line has no columns to sort by in turn
        options = dataclasses.replace(options, by=tuple(options.unique_by_specs))
    if not (options.by_specs or options.is_keyless):
        raise UsageError("--format jsonl needs a key, such as --by user.name")
    if len(options.by_specs) + len(options.unique_by_specs) > kernels.MOST_PATHS:
        raise UsageError(f"JSON Lines can be sorted by at most {kernels.MOST_PATHS} keys")
    bodies, added = with_folder_fields(without_byte_order_marks(inputs))
    first = next((each for each in bodies if each.size), None)
    lines = first.read(first.start, _PEEK).split(b"\n") if first else [b""]
    known = tuple(dict.fromkeys(path for line in lines[:_PEEK_LINES] for path in _paths_in(line)))
    known += tuple(name for name in added if not matching(name, known))
    keys = []
    for key in (*map(as_spelt, grouping_keys(options, known)), *column_keys(options, known)):
        found = [known[index] for index in matching(key.column, known)]
        if len(found) > 1:
            raise UsageError(f"--by {key.column} could mean {' or '.join(map(repr, found))}")
        keys.append(dataclasses.replace(key, column=found[0]) if found else key)
    spelt: Sequence[int] = ()
    if options.command == "uniq":
        keys = list(map(as_spelt, keys))
    elif options.unique:
        every, paths = with_spellings(tuple(keys), range(len(keys)))
        keys, spelt = list(every), paths[len(keys) :]
    format = JsonLines(
        descending=False,
        unique=options.unique,
        group_keys=len(options.unique_by_specs),
        counted=options.count,
        keys=tuple(keys),
        column_formats=(ColumnFormat.default(False),) * len(keys),
        ending=b"\r\n" if lines[0].endswith(b"\r") else b"\n",
        known=known,
        file=first.name if first else "",
        spelt=tuple(spelt),
        files=tuple(each.name for each in inputs) if options.unique or options.is_grouped else (),
    )
    return Opened(format, codecs.BOM_UTF8 if first and first.start else b"", bodies)


def _paths_in(line: bytes) -> list[str]:
    def paths(value: object, prefix: str) -> Iterator[str]:
        if isinstance(value, list):
            value = dict(enumerate(value[:2]))
        for name, inner in value.items() if isinstance(value, dict) else ():
            yield f"{prefix}{name}"
            yield from paths(inner, f"{prefix}{name}.")

    with contextlib.suppress(ValueError, RecursionError):  # the sort says where it is broken
        return list(paths(json.loads(line.decode(errors="surrogateescape")), ""))
    return []
