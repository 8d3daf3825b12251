"""The reader and writer of Parquet's pages, and packed rows, against Arrow and DuckDB."""

import io
import random
from dataclasses import replace
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shuttle
from shuttle.errors import InputError
from shuttle.sorting.formats.parquet import page_writer, pages, reading
from shuttle.sorting.formats.parquet.arrays import ARROW_VERSION
from shuttle.sorting.formats.parquet.footer import UnreadableError
from shuttle.sorting.formats.parquet.opening import open_parquet
from shuttle.sorting.formats.parquet.row_groups import GroupReader, RowGroupChunk
from shuttle.sorting.formats.parquet.rows import Packing
from shuttle.sorting.formats.parquet.writing import FileWriter
from shuttle.sorting.inputs import Input
from shuttle.sorting.options import SortOptions
from shuttle.storage import Location, Source
from shuttle.storage.search import find_sources


def flat_table(rows, nulls=0.2):
    """Columns with few and many values, long runs, and long stretches of nulls."""
    rng = np.random.default_rng(0)
    few, many = rng.integers(-3, 300, rows), rng.integers(-(2**62), 2**62, rows)
    runs, late = np.arange(rows) // 37, np.where(np.arange(rows) < rows // 2, few, many)
    text = pc.binary_join_element_wise(pa.array(many).cast("str"), "é", "-")
    columns = {
        "few": few,
        "many": many,
        "runs": runs.astype("i4"),
        "late": late,
        "same": np.full(rows, 7),
        "int8": few.astype("i1"),
        "uint16": many.astype("u2"),
        "uint32": many.astype("u4"),
        "uint64": many.astype("u8"),
        "bool": few > 100,
        "float": few.astype("f4") / 4,
        "double": many / 3,
        "date": pa.array(few.astype("i4")).cast(pa.date32()),
        "at": pa.array(many >> 8).cast(pa.timestamp("us")),
        "word": pa.array(few % 9).cast("str"),
        "text": text,
        "late text": pa.array(late).cast("str"),
        "long": pc.binary_repeat("ab", pa.array(np.where(few == 5, 400, few % 3))).cast("binary"),
    }
    for digits, values in (7, few), (13, many >> 22), (18, many >> 4), (25, many), (38, few):
        whole = pa.array(values).cast(pa.decimal128(38, 0)).cast(pa.decimal128(digits, 0))
        columns[f"decimal{digits}"] = whole.view(pa.decimal128(digits, 2))
    arrays = [pa.array(each) for each in columns.values()]
    if not nulls:
        fields = [pa.field(n, a.type, nullable=False) for n, a in zip(columns, arrays, strict=True)]
        return pa.table(arrays, pa.schema(fields))
    masks = ((rng.random(rows) < nulls) | (np.arange(rows) * 9 // rows == 4) for _ in arrays)
    arrays = [pc.if_else(m, pa.nulls(rows, a.type), a) for m, a in zip(masks, arrays, strict=True)]
    return pa.table(arrays, list(columns))


def opened(path, **options):
    (source,) = find_sources([Location.parse(str(path))])
    inputs = [Input(str(path), source)]
    return open_parquet(SortOptions(**options), inputs).format, inputs


def read(format, inputs, size=1 << 30):
    return pa.concat_tables(each for chunk in format.split(inputs, size) for each in chunk.tables())


def statistics(file):
    footer = pq.read_metadata(file)
    groups = map(footer.row_group, range(footer.num_row_groups))
    found = (group.column(i).statistics for group in groups for i in range(group.num_columns))
    return [(s.null_count, s.has_min_max and (s.min_raw, s.max_raw)) for s in found]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.parquet"


@pytest.fixture
def without_arrow(monkeypatch):
    """Arrow takes over from a page that cannot be read, which would hide a fault."""

    def refuse(*_, **__):
        raise AssertionError("Arrow was asked to read a column")

    return lambda: monkeypatch.setattr(pq.ParquetFile, "iter_batches", refuse)


@pytest.mark.parametrize("nulls", [0, 0.2])
@pytest.mark.parametrize(
    "options",
    [
        {"write_page_checksum": True},
        {"compression": "zstd", "data_page_version": "2.0", "store_decimal_as_integer": True},
        {"compression": "gzip", "use_dictionary": False, "use_deprecated_int96_timestamps": True},
        {"compression": "none", "dictionary_pagesize_limit": 3000},
    ],
)
def test_pages_are_read_as_arrow_reads_them_from_any_row(path, without_arrow, options, nulls):
    table = flat_table(3000, nulls)
    if "use_deprecated_int96_timestamps" in options:
        table = table.drop(["at"]).append_column("at", table["date"].cast(pa.timestamp("ns")))
    pq.write_table(table, path, data_page_size=500, write_batch_size=211, **options)
    without_arrow()
    format, inputs = opened(path)
    (group,) = reading.groups_of(inputs)
    for memory, start, rows in (1 << 30, 0, 3000), (1 << 30, 1237, 101), (0, 2111, 300):
        reader = GroupReader(format.schema, format.packing, format.unit, memory)
        codec, every = reader.codec(), range(table.num_columns)
        batches = reader.batches(codec, group.part(start, 3000), rows, every)
        assert pa.concat_tables(codec.table(b, table.schema) for b in batches) == table[start:]


def test_no_byte_is_read_twice_and_small_chunks_are_read_together(path, monkeypatch):
    rng, rows = np.random.default_rng(0), 100_000
    columns = {f"few {i}": rng.integers(0, 9, rows) for i in range(8)}
    table = pa.table(columns | {"large": rng.random(rows)})
    pq.write_table(table, path, use_dictionary=list(columns), data_page_size=90_000)
    (format, inputs), sizes, read_into = opened(path), [], Source.read_into
    monkeypatch.setattr(
        Source, "read_into", lambda *given: sizes.append(len(given[2])) or read_into(*given)
    )
    assert read(format, inputs) == table
    assert len(sizes) == 3 and sum(sizes) < path.stat().st_size


def test_duckdbs_pages_are_read(path, without_arrow):
    duckdb.from_arrow(flat_table(3000)).write_parquet(str(path))
    expected = pq.read_table(path)
    without_arrow()
    assert read(*opened(path)) == expected


def test_columns_in_other_encodings_are_left_to_arrow(path):
    table = flat_table(500)
    encodings = {"many": "DELTA_BINARY_PACKED", "text": "DELTA_BYTE_ARRAY"}
    options = {"use_dictionary": ["word"], "data_page_version": "2.0"}
    pq.write_table(table, path, column_encoding=encodings, **options)
    assert read(*opened(path)) == table


def test_arrow_goes_on_from_a_page_that_cannot_be_read(path, monkeypatch):
    pq.write_table(table := flat_table(500), path)
    _, inputs = opened(path)
    (group,), calls, decode = reading.groups_of(inputs), iter(range(60)), pages.PageReader.read

    def failing(self, count):
        if next(calls, None) is None:
            raise UnreadableError
        return decode(self, count)

    monkeypatch.setattr(pages.PageReader, "read", failing)
    reader = GroupReader(table.schema, (), "ns", 1 << 30)
    codec = reader.codec()
    batches = reader.batches(codec, group.part(30, 490), 70, range(table.num_columns), threads=3)
    assert pa.concat_tables(codec.table(b, table.schema) for b in batches) == table[30:490]


def test_damage_anywhere_is_an_error_or_else_what_arrow_reads(tmp_path):
    table, file = flat_table(200).select(["few", "runs", "word", "text", "bool"]), io.BytesIO()
    pq.write_table(table, file, compression="none", store_schema=False, write_statistics=False)
    rng, refused, footer = random.Random(0), 0, pq.read_metadata(file).serialized_size + 8
    for attempt in range(150):
        data = bytearray(file.getvalue())
        place = rng.randrange(len(data) - footer) if attempt % 2 else -rng.randrange(1, footer)
        data[place] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{attempt}.parquet").write_bytes(data)
        try:
            found = read(*opened(path))
        except InputError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert len(found) == 200 if place < 0 else found == pq.read_table(path)
    assert refused > 10


def test_a_row_group_that_claims_too_few_rows_is_refused(path, sort):
    pq.write_table(pa.table({"n": range(47)}), path, store_schema=False)
    before, _, after = path.read_bytes().rpartition(b"\x16\x5e")  # the last count of 47
    path.write_bytes(before + b"\x16\x02" + after)
    with pytest.raises(InputError, match="its row groups have 1 of its 47 rows"):
        sort(path)


def test_a_page_is_held_to_its_checksum(path, sort):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"s": ["hello"]}), path, **options)
    path.write_bytes(path.read_bytes().replace(b"hello", b"jello"))
    with pytest.raises(InputError, match=r"in.parquet is cut short, damaged .* CRC"):
        sort(path)


@pytest.mark.parametrize(
    ("compression", "nulls", "integers"),
    [("snappy", 0.2, True), ("zstd", 0, False), ("none", 1, False)],
)
def test_pages_are_written_with_the_statistics_that_arrow_gives(path, compression, nulls, integers):
    table, theirs = flat_table(50_000, nulls), io.BytesIO()
    writer = replace(FileWriter.for_schema(table.schema, compression), integer_decimals=integers)
    path.write_bytes(b"".join(writer.part([table[:49_000], table[:0], table[49_000:]])))
    assert pq.read_table(path) == table
    assert duckdb.read_parquet(str(path)).to_arrow_table().cast(table.schema) == table
    options = {"compression": compression, "store_decimal_as_integer": integers}
    pq.write_table(table, theirs, row_group_size=49_000, **options)
    assert path.stat().st_size < 1.05 * len(theirs.getvalue())
    assert statistics(path) == statistics(theirs)


def test_snappy_is_as_small_where_its_search_is_left_out(path, monkeypatch):
    rng, rows = np.random.default_rng(0), 70_000
    columns = {f"{bits} bits": rng.integers(0, 2**bits, rows) for bits in (20, 24, 31, 60)}
    columns["negative"] = pa.array(-1 - columns["24 bits"], mask=rng.random(rows) < 0.1)
    columns["grows"] = columns["60 bits"] >> np.repeat([40, 37, 30, 2, 40], rows // 5)
    columns["in order"] = np.cumsum(rng.integers(0, 2, rows) << rng.integers(0, 18, rows))
    table, theirs, searched = pa.table(columns), io.BytesIO(), []
    compress = page_writer.PageCompressor.compress
    monkeypatch.setattr(
        page_writer.PageCompressor, "compress", lambda *a: searched.append(1) or compress(*a)
    )
    path.write_bytes(b"".join(FileWriter.for_schema(table.schema, "snappy").part([table])))
    assert pq.read_table(path) == table == duckdb.read_parquet(str(path)).to_arrow_table()
    pq.write_table(table, theirs, use_dictionary=False)
    assert path.stat().st_size < 1.05 * len(theirs.getvalue())
    assert len(searched) < 15  # of 21 pages, and dictionaries


def test_strings_are_written_as_snappy_with_no_search(path, monkeypatch):
    rng = random.Random(0)
    texts = {
        "ids": lambda: f"customer-{rng.getrandbits(44)}".encode(),
        "any length": lambda: rng.randbytes(rng.choice([0, 1, 2, 56, 57, 60, 61, 64, 65, 300])),
        "long start": lambda: b"x" * 70 + rng.randbytes(rng.randrange(4)),
        "far apart": lambda: rng.randbytes(70_000 if rng.random() < 0.002 else 9),
        "one length": lambda: rng.randbytes(300),
        "nulls": lambda: None if rng.random() < 0.3 else b"k" + rng.randbytes(20),
    }
    table = pa.table({name: [text() for _ in range(9000)] for name, text in texts.items()})
    writer, theirs = FileWriter.for_schema(table.schema, "snappy"), io.BytesIO()
    pq.write_table(table, theirs)
    assert len(b"".join(writer.part([table]))) < 1.05 * len(theirs.getvalue())
    monkeypatch.setattr(page_writer.PageCompressor, "ratio", lambda *_: 9)
    monkeypatch.setattr(page_writer.PageCompressor, "compress", None)  # so all pages are skimmed
    monkeypatch.setattr(page_writer.PageWriter, "_code", lambda *_: False)
    path.write_bytes(b"".join(writer.part([table])))
    assert pq.read_table(path) == table == duckdb.read_parquet(str(path)).to_arrow_table()


@pytest.mark.parametrize("compression", ["gzip", "brotli", "lz4"])
def test_the_output_has_the_inputs_codec(path, sort, compression):
    pq.write_table(table := flat_table(100), path, compression=compression)
    file = pq.ParquetFile(io.BytesIO(sort(path, by="many")))
    assert file.read() == table.sort_by("many")
    first = file.metadata.row_group(0).column(0)
    assert first.compression == pq.read_metadata(path).row_group(0).column(0).compression


def test_nan_and_very_long_strings_have_no_bounds_and_zero_has_both():
    nan = float("nan")
    table = pa.table(
        {"a": [nan, 0.0, 2.0], "b": [nan] * 3, "c": [-0.0] * 3, "d": ["z" * 5000, "a", "b"]}
    )
    data = b"".join(FileWriter.for_schema(table.schema, "none").part([table]))
    columns = pq.read_metadata(io.BytesIO(data)).row_group(0).to_dict()["columns"]
    bounds = [(each["statistics"]["min"], each["statistics"]["max"]) for each in columns]
    assert repr(bounds) == "[(None, None), (None, None), (-0.0, 0.0), (None, None)]"


def test_duckdbs_filters_find_a_nan_in_the_output(path):
    floats = [1.0, float("nan"), None, 2.0]
    table = pa.table({"x": floats, "s": [{"n": 1.0, "x": x} for x in floats]})
    path.write_bytes(b"".join(FileWriter.for_schema(table.schema, "none").part([table])))
    for test in ("x > 9", "isnan(x)", "s.x > 9"):
        assert duckdb.sql(f"select count(*) from '{path}' where {test}").fetchall() == [(1,)]
    assert pq.read_metadata(path).row_group(0).column(1).statistics.max == 1


@pytest.mark.parametrize("order", ["", ":desc", ":nulls-first"])
def test_values_that_the_packing_did_not_expect_are_kept_and_sorted(path, sort, monkeypatch, order):
    edges = [-(2**63), -1, 0, 99, 100, 101, *range(348, 358), 2**63 - 1, None]
    words = ["a", "b", "c", "", "x" * 252, "y" * 253, "z" * 70_000, None]
    rng = random.Random(0)
    table = pa.table({"n": rng.choices(edges, k=300), "s": rng.choices(words, k=300)})
    pq.write_table(table, path, row_group_size=40)
    fitted, packing = GroupReader.fitted, (Packing(1, 100), Packing(1, 0, (b"b", b"a")))
    monkeypatch.setattr(
        GroupReader, "fitted", lambda *given: (replace(fitted(*given)[0], packing=packing), 20)
    )
    output = pq.read_table(io.BytesIO(sort(path, by=f"n{order}", chunk_size=1500)))
    rows = table.to_pylist()
    expected = sorted(
        (r for r in rows if r["n"] is not None), key=lambda r: r["n"], reverse="desc" in order
    )
    nulls = [row for row in rows if row["n"] is None]
    assert output.to_pylist() == (nulls + expected if "first" in order else expected + nulls)


def test_a_changed_writer_drops_and_retypes_columns_in_the_footer_too(path):
    frame = pd.DataFrame({"day": [1, 1], "n": [3, 2], "c": pd.Categorical(["x", "y"], ["y", "x"])})
    frame.to_parquet(path)
    format, inputs = opened(path, by=("c", "day", "n"))
    writer = format.writer.changed(pa.schema([("n", pa.float64()), format.schema.field("c")]))
    rows = next(format.split(inputs, 1 << 20)).load(format.framing)
    file = io.BytesIO(b"".join(format.written(writer, [rows.data[: rows.size]], True, True)))
    pd.testing.assert_frame_equal(pd.read_parquet(file), frame[["n", "c"]].astype({"n": float}))
    assert pq.read_metadata(file).row_group(0).sorting_columns == (pq.SortingColumn(1),)


def test_int96_times_before_1970_are_written_as_others_read_them():
    table = pa.table({"at": pa.array([-1, None, -(10**16) - 1], pa.timestamp("us"))})
    file = io.BytesIO(b"".join(FileWriter(table.schema, "none", int96=True).part([table])))
    assert pq.read_table(file, coerce_int96_timestamp_unit="us") == table
    table = pa.table({"s": table.to_struct_array()})
    written = FileWriter(table.schema, "none", int96=True).part([table])
    if ARROW_VERSION < 23:
        with pytest.raises(InputError, match=r"'s' has INT96 .* install pyarrow 23"):
            list(written)
    else:
        assert (
            pq.read_table(io.BytesIO(b"".join(written)), coerce_int96_timestamp_unit="us") == table
        )


@pytest.mark.parametrize("by", [["a"], ["b", "a"], ["late"], ["a", "n"]])
def test_rows_are_counted_by_their_dictionary_codes(path, tmp_path, by):
    rng, rows = np.random.default_rng(0), 150_000
    late = np.where(np.arange(rows) < 70_000, 0, rng.integers(0, 9000, rows))  # turns plain
    numbers = {"a": rng.integers(0, 40, rows), "b": rng.integers(0, 3, rows), "late": late}
    texts = {k: pa.array(v, mask=rng.random(rows) < 0.1).cast("str") for k, v in numbers.items()}
    table = pa.table(texts | {"n": numbers["b"]})
    pq.write_table(table, path, row_group_size=140_000, dictionary_pagesize_limit=9000)
    report = shuttle.uniq(path, tmp_path / "out.parquet", by=by, count=True)
    found = pq.read_table(tmp_path / "out.parquet")
    expected = table.group_by(by).aggregate([([], "count_all")]).rename_columns([*by, "count"])
    order = [(name, "ascending") for name in by]
    assert found.sort_by(order) == expected.sort_by(order)
    assert (report.records, report.repeats) == (rows, rows - len(expected))


def test_compact_passes_columns_on_with_no_rows_between(tmp_path, monkeypatch):
    table = flat_table(4000)
    table = table.append_column("nested", table.select(["few", "word"]).to_struct_array())
    (folder := tmp_path / "in").mkdir()
    for start in range(0, 4000, 500):
        options = {"use_dictionary": start != 1000, "compression": "zstd"}
        pq.write_table(table[start : start + 500], folder / f"{start:04}.parquet", **options)
    monkeypatch.setattr(RowGroupChunk, "pieces", None)
    shuttle.compact(folder, tmp_path / "out", shards=3)
    files = [pq.read_table(each) for each in sorted((tmp_path / "out").glob("*.parquet"))]
    assert list(map(len, files)) == [1334, 1333, 1333]
    assert pa.concat_tables(files) == table


def test_compact_counts_long_words_that_outgrow_the_dictionary(path, tmp_path):
    rng = np.random.default_rng(0)
    words = pa.array([rng.bytes(2000) for _ in range(1000)])
    table = pa.table({"word": words.take(np.arange(10_000) // 10)})
    pq.write_table(table, path, row_group_size=2000)
    shuttle.compact(path, tmp_path / "out", shards=1, buffer_size="64M", parallel=1)
    (file,) = map(pq.ParquetFile, (tmp_path / "out").glob("*.parquet"))
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    assert max(each.total_byte_size for each in groups) < 4_000_000
    assert file.read() == table


def test_a_name_that_is_not_utf_8_is_an_error_of_the_file(path, tmp_path):
    pq.write_table(pa.table({"n": [1], "other": [2]}), path, store_schema=False)
    path.write_bytes(path.read_bytes().replace(b"other", b"\xffther"))
    with pytest.raises(InputError, match="damaged or not Parquet"):
        shuttle.sort(path, tmp_path / "out.parquet", by="n")


def test_rows_are_as_narrow_as_the_values_allow(path):
    rows = range(1000)
    table = {
        "n": [10**15 + n for n in rows],
        "price": pa.array([Decimal(n % 200) for n in rows], pa.decimal128(15, 0)),
        "mode": ["by air", "by a slow boat"] * 500,
    }
    pq.write_table(pa.table(table), path)
    assert opened(path)[0].row_size == 5 + 2 + 1 + 1


@pytest.mark.parametrize("nested", [False, True])
def test_a_huge_row_group_is_shared_out_by_rows_or_else_by_columns(path, tmp_path, nested):
    values = np.random.default_rng(0).integers(-(2**63), 2**63, (3, 150_000))
    table = pa.table(list(values), ["a", "b", "c"])
    if nested:
        table = table.append_column("l", pa.array([[b"x" * 99]] * len(table)))
    pq.write_table(table, path)
    report = shuttle.sort(path, tmp_path / "out.parquet", by="b", chunk_size="1M")
    assert report.splits == (1 if nested else 4)
    assert pq.read_table(tmp_path / "out.parquet") == pq.read_table(path).sort_by("b")
