"""Chooses a sort's format from its options and inputs, and refuses files of other formats."""

import codecs
import importlib
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

from shuttle.errors import InputError, UsageError
from shuttle.sizes import KIB
from shuttle.sorting.compression import CODECS, extensions, is_archive
from shuttle.sorting.formats.base import Opened, refuse_wide_text
from shuttle.sorting.formats.numbers import is_one_line_of_integers
from shuttle.sorting.inputs import Input
from shuttle.sorting.keys.spec import LETTERS
from shuttle.sorting.options import SortOptions, flag
from shuttle.sorting.spool import STANDARD_INPUT


class _Row(NamedTuple):
    """`opener` is a function in `module`, which is imported when it is needed."""

    module: str
    opener: str
    takes: set[str]
    extensions: tuple[str, ...] = ()


_COMMON = {"format", "reverse", "unique", "stable"}
_HEADERS = {"header", "header_prefix"}
_TEXT = {"encoding", "footer", "comment_prefix"}
_GNU = {"key", "field_separator", "zero_terminated", *LETTERS.values()}
_TABLE = _COMMON | {"by", "null"}
_DELIMITED = _TABLE | _TEXT | _HEADERS | {"no_header", "delimiter", "quotes", "escape"}
FORMATS = {
    "lines": _Row("lines", "open_lines", _COMMON | _TEXT | _HEADERS | _GNU),
    "numbers": _Row("numbers", "open_numbers", _COMMON | {"numeric_sort"}),
    "records": _Row("records", "open_records", _COMMON | {"record_size", "key_size"}),
    "csv": _Row("csv", "open_csv", _DELIMITED, (".csv", ".psv")),
    "tsv": _Row("csv", "open_tsv", _DELIMITED, (".tsv", ".tab")),
    "jsonl": _Row("jsonl", "open_json_lines", _TABLE | _TEXT, (".jsonl", ".ndjson", ".json")),
    "parquet": _Row("parquet.opening", "open_parquet", _TABLE, (".parquet", ".pq")),
}


def check_options(options: SortOptions) -> None:
    """Refuse options that go with no format, or not with the one named, before input is read."""
    if options.format is not None:
        _require_fit(options.format.lower(), options)
    elif not any(options.given().keys() <= row.takes for row in FORMATS.values()):
        _require_fit(_by_options(options) or "lines", options)


def format_name(options: SortOptions, inputs: Sequence[Input], is_table: bool = False) -> str:
    """The format that was asked for, or else the one that the options and inputs call for.

    If the input `is_table`, it is lines only if they are JSON or an option calls for lines.
    """
    if options.format is not None:
        return options.format.lower()
    given = options.given().keys()
    named = {by_extension(each.name): each.name for each in inputs if each.size}
    fitting = [name for name in named if name and given <= FORMATS[name].takes]
    if not (options.names_keys or (is_table and options.is_keyless)) and "jsonl" in fitting:
        fitting.remove("jsonl")  # with no key, its lines are just lines
        for each in inputs:
            if by_extension(each.name) == "jsonl" and _start(each)[:1] == b"[":
                _json_lines().refuse_json_array(each)
    if options.command in ("shuf", "uniq"):
        _refuse_cut_records(options, inputs)
    if fitting and len(named) > 1 and (len(fitting) > 1 or not _by_options(options)):
        one, other = list(named.values())[:2]
        raise UsageError(f"{one} and {other} seem to be of different formats; give --format")
    if "parquet" in named:
        return "parquet"  # also to refuse GNU's flags, as its bytes are never lines
    if fitting:
        return fitting[0]
    first, start = next(((e, start) for e in inputs if (start := _start(e))), (None, b""))
    if start.startswith(b"PAR1\x15") and options.record_size is None:
        return "parquet"  # Hive and Athena give its files no extension
    name = _by_options(options)
    if not name and options.names_keys and given <= FORMATS["jsonl"].takes and start[:1] == b"{":
        return "jsonl"
    if is_table and not name and given <= FORMATS["csv"].takes and not holds_json(inputs):
        name = "csv"
    if name == "csv" and given <= FORMATS["jsonl"].takes:
        is_json = start[:1] == b"{" or (start[:1] == b"[" and _json_lines().starts_as_json(first))
        return "jsonl" if is_json else name
    # What is piped is often one line only by chance, as when grep finds one match.
    is_file = len(inputs) == 1 and inputs[0].original and inputs[0].name != STANDARD_INPUT
    could_be_numbers = is_file and options.command == "sort" and given <= FORMATS["numbers"].takes
    return "numbers" if could_be_numbers and is_one_line_of_integers(inputs[0]) else name or "lines"


def _refuse_cut_records(options: SortOptions, inputs: Sequence[Input]) -> None:
    """Stop before the lines of one record are taken for several. `sort` does as GNU's does."""
    for each in inputs:
        name = by_extension(each.name)
        if name in ("csv", "tsv") and options.ignore_case and not options.key:
            raise UsageError(
                f"-i compares lines, and {each.name} is a table; write --by COLUMN:nocase for "
                "each column to compare, or give --format lines"
            )
        if name == "jsonl" and each is inputs[0] and re.match(rb"\{[ \t\r]*\n", _start(each)):
            raise InputError(
                f"{each.name} has a JSON value of several lines, and shuttle reads JSON Lines, "
                "with one value a line; convert it with: jq -c ."
            )


def _start(file: Input) -> bytes:
    return file.read(0, 64).lstrip(b"\xef\xbb\xbf \t\r\n")


def _json_lines() -> ModuleType:
    return importlib.import_module(f"{__package__}.jsonl")


def open_format(name: str, options: SortOptions, inputs: Sequence[Input]) -> Opened:
    _require_fit(name, options)
    module = importlib.import_module(f"{__package__}.{FORMATS[name].module}")
    opener: Callable[..., Opened] = getattr(module, FORMATS[name].opener)
    is_json = name == "lines" and holds_json(inputs) and options.format is None
    if is_json and options.given().keys() <= FORMATS["jsonl"].takes:
        return opener(options, inputs, is_json=True)
    return opener(options, inputs)


def holds_json(inputs: Sequence[Input]) -> bool:
    return all(by_extension(each.name) == "jsonl" for each in inputs)


def by_extension(file: str) -> str | None:
    extension, _ = extensions(file)
    return next((name for name, row in FORMATS.items() if extension in row.extensions), None)


def _by_options(options: SortOptions) -> str | None:
    """The first format that takes an option which lines don't."""
    own = options.given().keys() - FORMATS["lines"].takes
    return next((name for name, row in FORMATS.items() if own & row.takes), None)


def _require_fit(name: str, options: SortOptions) -> None:
    if name not in FORMATS:
        raise UsageError(f"--format must be one of {', '.join(FORMATS)}, not {name!r}")
    for option in options.given():
        if option not in FORMATS[name].takes:
            hint = (
                "; write keys like --by amount:number:desc" if "by" in FORMATS[name].takes else ""
            )
            raise UsageError(f"{flag(option)} does not go with --format {name}{hint}")


_FOREIGN = {
    ".7z": "7-Zip",
    ".arrow": "Arrow",
    ".avro": "Avro",
    ".bam": "BAM",
    ".bcf": "BCF",
    ".br": "Brotli",
    ".cram": "CRAM",
    ".deflate": "Deflate",
    ".feather": "Arrow",
    ".h5": "HDF5",
    ".hdf5": "HDF5",
    ".lzma": "LZMA",
    ".lzo": "LZO",
    ".npy": "NumPy",
    ".ods": "OpenDocument",
    ".orc": "ORC",
    ".pkl": "pickle",
    ".rar": "RAR",
    ".snappy": "Snappy",
    ".sqlite": "SQLite",
    ".xlsx": "Excel",
}
_MAGIC = {
    b"\x1f\x8b\x08": ".gz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"\xfd7zXZ\0": ".xz",
    b"PK\x03\x04": ".zip",
    b"\x04\x22\x4d\x18": ".lz4",
    b"BZh91AY&SY": ".bz2",
}
# Hive names its files `000000_0`, whatever they hold.
_FOREIGN_MAGIC = {
    rb"ORC[\x00-\x1f].{0,8}\x00": "ORC",
    rb"Obj\x01": "Avro",
    rb"SEQ\x06": "SequenceFile",
    rb"ARROW1\x00": "Arrow",
    rb"SQLite format 3\x00": "SQLite",
    rb"\xd0\xcf\x11\xe0": "Excel",
}
# Tools also give these names to text, which keeps its name when it is sorted.
_OFTEN_FOREIGN = {
    ".db": "database",
    ".dta": "Stata",
    ".duckdb": "DuckDB",
    ".gpkg": "GeoPackage",
    ".nc": "NetCDF",
    ".rds": "RDS",
    ".sas7bdat": "SAS",
    ".sav": "SPSS",
    ".xls": "Excel",
    ".xlsb": "Excel",
    ".xlsm": "Excel",
}


def refuse_foreign_inputs(inputs: Sequence[Input]) -> None:
    """Stop before the bytes of such a file are sorted as if they were lines."""
    advice = "or give --format to take its bytes as they are"
    for each in inputs:
        if kind := _FOREIGN.get(extensions(each.name)[0]):
            raise InputError(f"{each.name}: shuttle does not read {kind}; convert it, {advice}")
    if first := next((each for each in inputs if each.size), None):
        start = first.read(0, 4 * KIB)
        for kind in (k for magic, k in _FOREIGN_MAGIC.items() if re.match(magic, start, re.DOTALL)):
            raise InputError(f"{first.name}: shuttle does not read {kind}; convert it, {advice}")
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and b"\0" in start:
            refuse_wide_text(first, start)
        for extension in (e for magic, e in _MAGIC.items() if start.startswith(magic)):
            raise InputError(
                f"{first.name} starts as a {extension} file does; unpack it or name it so, {advice}"
            )


def refuse_foreign_output(name: str, inputs: Sequence[str]) -> None:
    extension = extensions(name)[0]
    is_kept = any(extensions(each)[0] == extension for each in inputs)
    foreign = _FOREIGN if is_kept else _FOREIGN | _OFTEN_FOREIGN
    if kind := extension[1:] if is_archive(name) else foreign.get(extension):
        raise UsageError(
            f"{name}: shuttle does not write {kind} files; name the output like the input, "
            f"with one of {', '.join(sorted(CODECS))} at its end to compress it"
        )
