"""From a sort's options and inputs to its format."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shuttle.errors import UsageError
from shuttle.sizes import format_size, parse_size
from shuttle.sorting.chunks import LARGEST_RECORD
from shuttle.sorting.formats.base import Format
from shuttle.sorting.formats.lines import Lines
from shuttle.sorting.formats.numbers import Numbers, is_one_line_of_integers
from shuttle.sorting.formats.records import Records
from shuttle.sorting.inputs import Input
from shuttle.sorting.keys.spec import LETTERS
from shuttle.sorting.options import OrderOptions, flag


def _lines(options: OrderOptions) -> Lines:
    return Lines(
        descending=options.reverse,
        unique=options.unique,
        stable=options.stable,
        ending=b"\0" if options.zero_terminated else b"\n",
        keys=options.line_keys(),
        header_lines=options.header,
        header_prefix=os.fsencode(options.header_prefix or ""),
    )


def _numbers(options: OrderOptions) -> Numbers:
    return Numbers(descending=options.reverse, unique=options.unique, stable=options.stable)


def _records(options: OrderOptions) -> Records:
    if options.record_size is None:
        raise UsageError("--format records needs --record-size")
    size = parse_size(options.record_size)
    key_size = size if options.key_size is None else parse_size(options.key_size)
    if not 0 < size <= LARGEST_RECORD:
        raise UsageError(f"--record-size must be from 1 byte to {format_size(LARGEST_RECORD)}")
    if not 0 < key_size <= size:
        raise UsageError(f"--key-size must be from 1 to the record size, {size}")
    return Records(
        descending=options.reverse, unique=options.unique, record_size=size, key_size=key_size
    )


class _Row(NamedTuple):
    build: Callable[[OrderOptions], Format]
    takes: set[str]


_COMMON = {"format", "reverse", "unique", "stable"}
_LINE_OPTIONS = {"key", "field_separator", "zero_terminated", "header", "header_prefix"}
FORMATS = {
    "lines": _Row(_lines, _COMMON | _LINE_OPTIONS | set(LETTERS.values())),
    "numbers": _Row(_numbers, _COMMON | {"numeric_sort"}),
    "records": _Row(_records, _COMMON | {"record_size", "key_size"}),
}


def format_name(options: OrderOptions, inputs: Sequence[Input]) -> str:
    """The format that was asked for, or else the one that the options and inputs call for."""
    if options.format is not None:
        return options.format.lower()
    if options.record_size is not None:
        return "records"
    could_be_numbers = len(inputs) == 1 and options.given().keys() <= FORMATS["numbers"].takes
    return "numbers" if could_be_numbers and is_one_line_of_integers(inputs[0]) else "lines"


def build_format(name: str, options: OrderOptions) -> Format:
    if name not in FORMATS:
        raise UsageError(f"--format must be one of {', '.join(FORMATS)}, not {name!r}")
    for option in options.given():
        if option not in FORMATS[name].takes:
            raise UsageError(f"{flag(option)} does not go with --format {name}")
    return FORMATS[name].build(options)
