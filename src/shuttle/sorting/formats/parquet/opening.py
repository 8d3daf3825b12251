"""From Parquet files and the keys asked for to the output's schema and the format that sorts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import types

from shuttle.errors import InputError, UsageError
from shuttle.sizes import GIB
from shuttle.sorting.cells.column import ColumnFormat
from shuttle.sorting.cells.spec import CellType, ColumnKey
from shuttle.sorting.formats.base import Opened
from shuttle.sorting.formats.parquet import metadata, reading
from shuttle.sorting.formats.parquet.arrays import (
    children_of,
    leaf_fields,
    plain,
    plain_type,
    varies,
)
from shuttle.sorting.formats.parquet.footer import INT32, INT64
from shuttle.sorting.formats.parquet.format import COLUMN_COST, Parquet, is_typed
from shuttle.sorting.formats.parquet.pages import CODECS
from shuttle.sorting.formats.parquet.row_groups import GroupReader
from shuttle.sorting.formats.parquet.schema import (
    FileSet,
    InputFile,
    OutputLeaf,
    agreed,
    survey,
    united,
)
from shuttle.sorting.formats.parquet.writing import FileWriter, LeafName, leaf_names
from shuttle.sorting.formats.table import (
    as_spelt,
    column_index,
    column_keys,
    grouping_keys,
    with_spellings,
)
from shuttle.sorting.hive import folder_columns, folder_values
from shuttle.sorting.inputs import Input
from shuttle.sorting.options import SortOptions
from shuttle.system import cpu_count, memory_budget

_MEASURED_SCHEMAS = 8
_MOST_CATEGORIES = 1 << 15
_LAYOUT_KEYS = (b"content_defined_chunking",)  # these say how an input's pages were cut


class OutputSchema(NamedTuple):
    """The writer that keeps all that the inputs say, and the inputs by their own schemas."""

    writer: FileWriter
    file_sets: list[FileSet]


def open_parquet(options: SortOptions, inputs: Sequence[Input]) -> Opened:
    if not inputs:
        raise InputError("there are no Parquet files among the inputs")
    output = output_of(inputs)
    schema = output.writer.schema
    named = dict(_paths(schema, "", ()))
    if options.by_specs or options.is_keyless:
        keys = column_keys(options, list(named))
        paths = [_path(key.column, named, inputs[0].name) for key in keys]
    elif options.command == "uniq":  # rows are only compared, so lists can be too
        keys, paths = tuple(map(ColumnKey, schema.names)), [(i,) for i in range(len(schema))]
    else:
        scalars = {n: path for n, (path, kind) in named.items() if not types.is_nested(kind)}
        keys = tuple(ColumnKey(name, descending=options.reverse) for name in scalars)
        paths = list(scalars.values())
        if len(scalars) < sum(not types.is_struct(kind) for _, kind in named.values()):
            raise UsageError(f"{inputs[0].name} has lists, which have no order; give --by")
    grouping = grouping_keys(options, list(named))
    keys, paths = (
        grouping + keys,
        [_path(k.column, named, inputs[0].name) for k in grouping] + paths,
    )
    kinds = dict(named.values())
    keys = tuple(_fitted(key, kinds[path]) for key, path in zip(keys, paths, strict=True))
    if options.null_markers:
        _check_nulls(options.null_markers, keys, [kinds[path] for path in paths])
    compared = paths if options.unique and options.by_specs else paths[: len(grouping)]
    for name in (name for name, (path, _) in named.items() if path in compared):
        _check_present(name, output)
    if options.is_grouped:
        keys = tuple(
            as_spelt(key)
            if index < (len(grouping) or len(keys)) and (_has_hint(key) or key.flagged)
            else key
            for index, key in enumerate(keys)
        )
    elif options.unique and options.by_specs:
        texts = [i for i, key in enumerate(keys) if _has_hint(key) or key.flagged]
        spelt, spelt_of = with_spellings(tuple(keys[i] for i in texts), texts)
        keys += spelt[len(texts) :]
        paths += [paths[index] for index in spelt_of[len(texts) :]]
    ordering = slice(len(keys) if options.command == "uniq" else len(grouping), None)
    writer = replace(
        output.writer, sorted_by=tuple(_sorted_by(keys[ordering], paths[ordering], schema))
    )
    if options.count:  # only the keys' columns are read
        if len(set(paths)) < len(paths):
            raise UsageError("--by names a column twice, and the counts can hold it only once")
        read = sorted({path[0] for path in paths})
        schema = pa.schema(map(schema.field, read), schema.metadata)
        writer, paths = replace(writer, schema=schema), [(read.index(p[0]), *p[1:]) for p in paths]

    budget, threads = memory_budget(options.memory), options.parallel or cpu_count()
    if options.memory:  # a very wide table runs on fewer threads, and has less for its rows
        cost = COLUMN_COST * len(schema)
        threads = min(threads, max(budget // (4 * cost), 1))
        budget = max(budget - threads * cost // 2, budget // 2)
    memory = min(budget // threads, 2 * GIB)
    groups = list(reading.groups_of(inputs))
    filled = ([file.input for file in each.files] for each in output.file_sets)
    firsts = (group for files in filled if (group := next(reading.groups_of(files), None)))
    reader = GroupReader(schema, (), output.file_sets[0].unit, memory // 8)
    reader, row_size = reader.fitted(groups, list(itertools.islice(firsts, _MEASURED_SCHEMAS)))
    format = Parquet(
        descending=False,
        unique=options.unique,
        keys=keys,
        column_formats=(ColumnFormat.default(False),) * len(keys),
        paths=tuple(paths),
        unit=reader.unit,
        row_size=row_size,
        hinted=tuple(index for index, key in enumerate(keys) if _has_hint(key)),
        packing=reader.packing,
        memory=reader.memory,
        writer=writer,
        group_keys=len(grouping),
        counted=options.count,
    )
    return Opened(format, b"", inputs)


def _check_nulls(
    markers: Sequence[str], keys: Sequence[ColumnKey], kinds: Sequence[pa.DataType]
) -> None:
    """Refuse `--null` if no key heeds it, or if one that does not may hold such a value."""
    has_digits = any(letter.isdigit() for marker in markers for letter in marker)
    typed = [(k, t) for k, t in zip(keys, kinds, strict=True) if is_typed(k) and not _has_hint(k)]
    for key, kind in typed:
        if len(typed) == len(keys) or has_digits or varies(kind):
            raise UsageError(
                "--null applies to strings that a modifier such as :number reads, and so not to "
                f"--by {key}; Parquet has nulls of its own"
            )


def _check_present(key: str, output: OutputSchema) -> None:
    """Refuse a file without the key: its rows would all be null in it, and pass for repeats."""
    name = key.lower()
    lacking = [
        file_set
        for file_set in output.file_sets
        if name not in (stored.lower() for stored, _ in _paths(file_set.schema, "", ()))
    ]
    if len(lacking) == len(output.file_sets):  # it comes from folders, or an index
        return
    for file in (file for file_set in lacking for file in file_set.files):
        if file.rows and name not in folder_values(file.input):
            raise InputError(
                f"{file.input.name} has no column {key!r}, so its rows would all be taken for "
                "repeats; leave that file out, or use a key that every file has"
            )


_Named = dict[str, tuple[tuple[int, ...], pa.DataType]]


def _paths(fields: Iterable[pa.Field], prefix: str, path: tuple[int, ...]) -> Iterator[Any]:
    """Each column and each field of a struct, as (dotted name, (path, plain type))."""
    for index, field in enumerate(fields):
        kind = plain_type(field.type)
        yield prefix + field.name, ((*path, index), kind)
        if types.is_struct(kind):
            yield from _paths(kind, f"{prefix}{field.name}.", (*path, index))


def _path(column: str, named: _Named, file: str) -> tuple[int, ...]:
    # Whole columns first, so that a number counts those.
    names = sorted(named, key=lambda name: len(named[name][0]) > 1)
    path, kind = named[names[column_index(column, names, file)]]
    if types.is_nested(kind):
        raise UsageError(f"--by {column}: a {kind} has no order; name a column of single values")
    return path


def _has_hint(key: ColumnKey) -> bool:
    """Whether a key with no type says how its numbers or dates are spelt, and so expects some."""
    return key.type is CellType.AUTOMATIC and key.expects_values


def _fitted(key: ColumnKey, kind: pa.DataType) -> ColumnKey:
    """The key as it applies to a column: only text is read as it says; all else sorts by type."""
    if varies(kind):
        only_folded = key.type is CellType.AUTOMATIC and key.nocase and not _has_hint(key)
        return replace(key, type=CellType.TEXT) if only_folded else key
    as_text = key.type is CellType.TEXT and not types.is_fixed_size_binary(kind)
    # Integers such as 20261231 are in the order of their dates, but not 31122026.
    as_date = types.is_integer(kind) and not any(
        (key.date_format or "") in each for each in ("%Y%m%d%H%M%S", "%Y%j")
    )
    if as_text or as_date or key.type is CellType.LISTED:
        raise UsageError(f"--by {key}: this column holds no text, and sorts by its values")
    return ColumnKey(key.column, key.descending, key.nulls_first)


def _sorted_by(
    keys: Sequence[ColumnKey], paths: Sequence[tuple[int, ...]], schema: pa.Schema
) -> Iterator[tuple[LeafName, bool, bool]]:
    """Parquet's `sorting_columns`: the keys, up to the first whose order it cannot state."""
    for key, path in zip(keys, paths, strict=True):
        if not is_typed(key) or _has_hint(key):
            return
        field, leaf = schema.field(path[0]), 0
        for index in path[1:]:
            *before, field = children_of(field.type)[: index + 1]
            leaf += sum(len(list(leaf_fields(each))) for each in before)
        yield (schema.field(path[0]).name, leaf), key.descending, key.nulls_first


def output_of(inputs: Sequence[Input]) -> OutputSchema:
    files, file_sets = survey(inputs)
    schema, leaves = united(file_sets)
    if not schema.names:
        raise InputError(f"{inputs[0].name} has no columns")
    metadata.check_references(leaves)
    schema, categories = _with_categories(schema, inputs)
    for column in folder_columns(inputs, schema.names):
        schema = schema.append(
            pa.field(column.name, pa.int64() if column.is_integer else pa.string())
        )
    schema, ranges = metadata.with_index_columns(schema, file_sets)

    # Arrow writes all timestamps as INT96, or none.
    sources = [each for leaf in leaves if types.is_timestamp(leaf.kind) for each in leaf.sources]
    int96 = bool(sources) and all(each.is_int96 for each in sources)
    keys = _shared_metadata(files, unchanged=file_sets[1:] == [] and schema == file_sets[0].schema)
    if reading.SPARK_SCHEMA not in keys:
        keys |= metadata.spark_metadata(files, schema, int96)
    if metadata.PANDAS_KEY not in keys or len(files) > 1:
        keys |= metadata.pandas_metadata(schema, file_sets, ranges, categories)
    keys |= metadata.calendar_metadata(files, leaves, int96) | metadata.geo_metadata(files, leaves)
    named = dict(zip(leaf_names(schema), leaves, strict=False))
    decimals = (each for leaf in leaves if types.is_decimal(leaf.kind) for each in leaf.sources)
    writer = FileWriter(
        schema.with_metadata(keys),
        _compression(inputs),
        categories,
        int96,
        integer_decimals=any(each.encoded.physical in (INT32, INT64) for each in decimals),
        local_times=frozenset(name for name, leaf in named.items() if _is_local_time(leaf)),
        logical_types={name: own for name, leaf in named.items() if (own := _logical_type(leaf))},
    )
    return OutputSchema(writer, file_sets)


def _compression(inputs: Sequence[Input]) -> str:
    """The first row group's. Arrow reads Hadoop's LZ4, but writes only the newer kind."""
    group = next(reading.groups_of(inputs), None)
    chunks = reading.encoded_footer(group.file).chunks(group.index) if group else []
    names = {codec: name for name, codec in CODECS.items()}
    return names.get(chunks[0].codec, "lz4") if chunks else "none"


def _shared_metadata(files: Sequence[InputFile], unchanged: bool) -> dict[bytes, bytes]:
    """What every input says, but for what sorting makes false or others must work out."""
    dropped = (*_LAYOUT_KEYS, *metadata.CALENDAR_KEYS, *(() if unchanged else metadata.SCHEMA_KEYS))
    shared = agreed([file.metadata for file in files])
    return {key: value for key, value in shared.items() if key not in dropped}


def _is_local_time(leaf: OutputLeaf) -> bool:
    return types.is_time(leaf.kind) and any(
        "isAdjustedToUTC=false" in str(each.logical_type) for each in leaf.sources
    )


def _logical_type(leaf: OutputLeaf) -> bytes:
    """That of a geometry, which Arrow cannot write as it was; or one that pyarrow 19 loses."""
    if native := [each for each in leaf.sources if metadata.is_native_geometry(each)]:
        filled = (each for each in native if len(native) == 1 or not each.is_all_null())
        return next(filled, native[0]).encoded.logical
    is_kept = {str(each.logical_type) for each in leaf.sources} in ({"UUID"}, {"JSON"})
    return leaf.sources[0].encoded.logical if is_kept else b""


def _with_categories(
    schema: pa.Schema, inputs: Sequence[Input]
) -> tuple[pa.Schema, dict[str, pa.Array]]:
    categories = {}
    for index, field in enumerate(schema):
        if not types.is_dictionary(kind := field.type):
            continue
        known = categories[field.name] = _united(_dictionaries(schema, field.name, inputs), field)
        if len(known) >= 1 << min(kind.index_type.bit_width - 1, 15):
            wider = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
            schema = schema.set(index, field.with_type(wider))
    return schema, categories


def _dictionaries(schema: pa.Schema, name: str, inputs: Sequence[Input]) -> Iterator[pa.Array]:
    for group in reading.groups_of(inputs):
        _, (column,) = next(group.batches(schema, 1, [name]))
        yield plain(column.dictionary)


def _united(dictionaries: Iterator[pa.Array], field: pa.Field) -> pa.Array:
    known = plain(pa.nulls(0, field.type.value_type))
    for other in dictionaries:
        if len(known) >= _MOST_CATEGORIES:
            break
        if not field.type.ordered:
            known = pa.concat_arrays([known, other]).unique()
            continue
        other, known = sorted((other, known), key=len)
        rest = iter(known)
        if not all(category in rest for category in other):
            raise InputError(f"the ordered categories of {field.name!r} differ among the inputs")
    return known
