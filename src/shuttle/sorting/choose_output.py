"""Settles the format, compression and files of an output, from its name and the options."""

import os
from collections.abc import Sequence
from dataclasses import replace

from shuttle import storage
from shuttle.errors import UsageError
from shuttle.sizes import MIB
from shuttle.sorting.compression import extensions, needs_bgzf
from shuttle.sorting.conversion import Conversion, parse_column_type
from shuttle.sorting.formats.base import Format
from shuttle.sorting.formats.choose import by_extension, holds_json
from shuttle.sorting.hive import folder_columns, folder_pairs
from shuttle.sorting.inputs import Input
from shuttle.sorting.options import SortOptions
from shuttle.sorting.output import Output
from shuttle.storage import Location, Source
from shuttle.storage.replacing import data_among, old_files, path_within

_USUAL_FILE = 512 * MIB
_TEXT_CODECS = {"none": "", "gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}
_TEXT_CODECS |= {"lz4": ".lz4", "bgzf": ".bgz"}
_PARQUET_CODECS = ("none", "snappy", "zstd", "gzip", "lz4", "brotli")
_OTHER_NAMES = {"gz": "gzip", "zst": "zstd", "bzip2": "bz2", "uncompressed": "none"}
_OTHER_NAMES |= {"zstandard": "zstd", "bgz": "bgzf"}


def output_at(name: str | None, options: SortOptions) -> Output:
    """Where the output goes, once that is known to be writable. It is said before any input."""
    location = None if name is None else Location.parse(name, options.storage_options)
    if options.check:
        return Output(None, is_stream=True)
    is_folder = bool(options.folder_flags) or (name or "").endswith("/")
    if location is None or storage.is_stream(location):
        if is_folder:
            flag = (options.folder_flags or ["--parts"])[0]
            raise UsageError(f"{flag} needs a folder to write to; give it with -o")
        return Output.stream(location)
    if options.overwrite and (there := storage.file_info(location)) and there.is_folder:
        storage.check_writable(location / storage.SUCCESS)
        is_folder, old = True, old_files(location)
    else:
        (storage.check_folder_writable if is_folder else storage.check_writable)(location)
        old = ()
    is_cut = options.partition_columns or (is_folder and options.command == "compact")
    size = options.file_bytes or _USUAL_FILE * bool(is_cut and not options.shards)
    output = Output(location, is_folder=is_folder, shards=options.shards or 0, file_size=size)
    return replace(output, old=old, overwrite=options.overwrite)


def wants_table(output: Output, options: SortOptions) -> bool:
    """Whether the input must be a table, even if its name does not say so."""
    is_parquet = by_extension(output.name) == "parquet"
    return bool(options.to or options.column_type or options.partition_columns or is_parquet)


def with_inputs(output: Output, inputs: Sequence[Input]) -> Output:
    """The output, once it is known that writing it will lose or repeat none of the `inputs`."""
    files = [each.original for each in inputs if each.original]
    if output.old and output.location:
        _check_overwrite(output.location, [name for name, _ in output.old], files)
        return replace(output, replaces_input=True)  # the old data goes, so the new must last
    replaced = [each for each in files if _same_file(output.location, each)]
    if replaced and len(inputs) > 1 and all(each.relative for each in replaced):
        raise UsageError(
            f"{output} is among the files of a folder or pattern to sort. If it is an earlier "
            "output, remove it; if it is an input, name the files one by one"
        )
    return replace(output, replaces_input=bool(replaced))


def _check_overwrite(folder: Location, old: Sequence[str], files: Sequence[Source]) -> None:
    read = {path: file for file in files if (path := path_within(folder, file.location))}
    for path, file in read.items():
        if len(file.relative) > len(path):
            raise UsageError(
                f"{folder} is inside an input, so its old rows would be read with the others; "
                "leave it out with --exclude, or write somewhere else"
            )
    data = set(data_among(folder, old))
    for path in sorted(read.keys() - data):
        raise UsageError(
            f"{folder / path} is left from an unfinished --overwrite; name the folder itself as "
            "the input, and such files are left out"
        )
    if read and (unread := sorted(data - read.keys())):
        raise UsageError(
            f"--overwrite would delete {folder / unread[0]}, which is not an input, though other "
            f"files in {folder} are; read all of the folder, or write somewhere else"
        )


def _check_folder_values(folder: Location, inputs: Sequence[Input], is_table: bool) -> None:
    """Refuse to replace inputs whose folders' names hold a column that their rows don't gain."""
    kept = {column.name.lower() for column in folder_columns(inputs) if is_table}
    for file in (each.original for each in inputs if each.original):
        for name, value in folder_pairs(path_within(folder, file.location) or ""):
            if name.lower() not in kept:
                how = f"name {folder} itself as the input" if is_table else "give its --format"
                raise UsageError(
                    f"--overwrite would lose {name}={value}, which only a folder's name holds; "
                    f"{how}, or write somewhere else"
                )


def _same_file(output: Location | None, input: Source) -> bool:
    if not (output and output.is_local and input.location.is_local):
        return False
    paths = output.path, input.location.path  # an archive's member is at no path
    return all(map(os.path.exists, paths)) and os.path.samefile(*paths)


def with_format(
    output: Output, options: SortOptions, name: str, format: Format, inputs: Sequence[Input]
) -> Output:
    """The output for records of the `format` called `name`: how they are converted and packed."""
    extension, compression = extensions(output.name)
    is_bgzf = needs_bgzf(extension, compression)
    named, given = by_extension(output.name), options.to and options.to.lower()
    if given and named and given != named and {given, named} != {"csv", "tsv"}:
        raise UsageError(f"{output} is named for {named}, and --to says {given}; change one")
    source = (
        "jsonl" if name == "lines" and holds_json(inputs) and not options.zero_terminated else name
    )
    is_table = source in ("csv", "tsv", "jsonl", "parquet")
    if not is_table and wants_table(output, options):
        raise UsageError(
            f"the input is read as {name}, with no columns to convert or partition; give "
            "--format csv, tsv, jsonl or parquet, and keys with --by"
        )
    if output.old and output.location:
        _check_folder_values(output.location, inputs, is_table)
    to = given or named or source
    codec = _codec(output, options, to == "parquet")
    conversion = _conversion(output, options, source, to, format) if is_table else None
    if conversion and to == "parquet":
        conversion = replace(conversion, codec=codec)
    elif codec:
        compression = _TEXT_CODECS[codec]
    if not named:
        own = extensions(inputs[0].name)[0] if inputs else ""
        extension = f".{to}" if to != source or (to == "parquet" and not own) else own
    elif given and given != named:
        extension = f".{given}"
    is_bgzf |= output.is_folder and needs_bgzf(extension, compression)
    output = replace(output, extension=extension, compression=compression, bgzf=is_bgzf)
    return (
        replace(output, conversion=conversion, encoding=None, footer=b"") if conversion else output
    )


def _codec(output: Output, options: SortOptions, is_parquet: bool) -> str | None:
    """The codec that `--compression` names, if it fits the output's format and name."""
    suffix = extensions(output.name)[1]
    if is_parquet and suffix:
        raise UsageError(f"{output}: Parquet is compressed within; leave out {suffix}")
    if options.compression is None:
        return None
    codec = _OTHER_NAMES.get(options.compression.lower(), options.compression.lower())
    if codec not in (known := _PARQUET_CODECS if is_parquet else tuple(_TEXT_CODECS)):
        raise UsageError(
            f"--compression of {'Parquet' if is_parquet else 'text'} is one of "
            f"{', '.join(known)}, not {options.compression!r}"
        )
    said = _OTHER_NAMES.get(suffix[1:], suffix[1:]) or "none"
    is_named = not (is_parquet or output.is_stream or (output.is_folder and not suffix))
    if is_named and said != codec and (said, codec) != ("gzip", "bgzf"):
        ending = f"with {_TEXT_CODECS[codec]}" if codec != "none" else f"without {suffix}"
        raise UsageError(f"{output} is not named for --compression {codec}; end it {ending}")
    return codec


def _conversion(
    output: Output, options: SortOptions, source: str, to: str, format: Format
) -> Conversion | None:
    """None if the rows can be written as they are."""
    own = getattr(format, "delimiter", b"") if source in ("csv", "tsv") else b""
    is_piped = not options.to and extensions(output.name)[0] == ".psv"
    delimiter = b"\t" if to == "tsv" else b"|" if is_piped else b","
    if own and not options.to and (to == source or (to == "tsv" and own == b"\t")):
        # A name such as out.csv does not ask for commas in place of semicolons.
        is_misnamed = by_extension(output.name) == "tsv" and format.separator
        delimiter = delimiter if is_misnamed else own
    source, to = ("csv" if each == "tsv" else each for each in (source, to))
    types = tuple(map(parse_column_type, options.column_type_specs))
    if source != "jsonl" and any(kind == "json" for _, kind in types):
        raise UsageError("--column-type NAME=json is for JSON Lines, whose values it keeps whole")
    is_rewritten = to == "parquet" and (options.compression or output.is_cut)
    is_same = source == to and own in (b"", delimiter)
    if is_same and not (types or options.partition_columns or is_rewritten):
        return None
    return Conversion(
        source,
        to,
        delimiter,
        encoding=options.encoding_as_read,
        column_types=types,
        partition_by=tuple(options.partition_columns),
        nulls=tuple(options.null_markers),
    )
