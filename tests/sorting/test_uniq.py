"""`shuttle uniq` and `sort --unique-by`, beside GNU's tools, pandas and DuckDB."""

import gzip
import json
import os
import random
import subprocess
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shuttle
from shuttle.cli.main import run
from shuttle.errors import InputError, JobError, UsageError
from shuttle.sorting import chunks, layout, tasks
from shuttle.sorting.kernels import groups as kernels
from shuttle.sorting.layout import SortLayout
from shuttle.sorting.sorters import groups, spans
from tests.sorting.keys.samples import needs_gnu_sort

RNG = random.Random(0)
WORDS = [RNG.randbytes(RNG.choice([0, 1, 3, 8, 20, 600])).hex() for _ in range(900)]
LINES = [f"{RNG.choice(WORDS[: RNG.choice([5, 900])])}\n" for _ in range(4000)]
FRAME = pd.DataFrame(
    {
        "id": [RNG.randrange(700) for _ in range(3000)],
        "day": [RNG.randrange(30) for _ in range(3000)],
        "name": [RNG.choice(["a,b", 'q"\\', "é\n\x01", "x" * 40, "y"]) for _ in range(3000)],
    }
)
FORMATS = pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])


@pytest.fixture
def uniq(tmp_path, write):
    def uniq(text, name=None, call=shuttle.uniq, **options):
        uniq.report = call(write(text, name), tmp_path / "output", **options)
        return (tmp_path / "output").read_bytes().decode()

    return uniq


@pytest.fixture(params=["one table", "tiny tables"])
def tables(request, monkeypatch):
    """With tiny ones, a chunk makes many runs, and a partition is read in shares."""
    if request.param == "tiny tables":
        monkeypatch.setattr(SortLayout, "table_size", 20_000)
        monkeypatch.setattr(SortLayout, "hash_partitions", lambda *_: 3)


@pytest.fixture
def through(tmp_path):
    """Runs a command on `FRAME` in a format, and gives the output as a frame."""

    def through(call, format, **options):
        source, output = tmp_path / f"in.{format}", tmp_path / f"out.{format}"
        if format == "parquet":
            FRAME.to_parquet(source, row_group_size=800, index=False)
        elif format == "csv":
            FRAME.to_csv(source, index=False)
        else:
            FRAME.to_json(source, orient="records", lines=True)
        report = call(source, output, **options | ({"escape": "quote"} if format == "csv" else {}))
        read = {"csv": pd.read_csv, "parquet": pd.read_parquet}.get(format)
        frame = read(output) if read else pd.read_json(output, lines=True)
        assert (report.records, report.records_written) == (len(FRAME), len(frame))
        assert report.repeats + report.left_out == len(FRAME) - len(frame)
        return frame.to_dict("list")

    return through


def shell(script, text):
    environment = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(
        script, shell=True, input=text.encode(), capture_output=True, env=environment, check=True
    )
    return done.stdout.decode()


def test_the_first_of_equal_lines_stays_in_its_place(uniq, tables):
    assert uniq("".join(LINES)) == "".join(dict.fromkeys(LINES))
    assert uniq.report.repeats == len(LINES) - len(set(LINES))


@needs_gnu_sort
def test_lines_are_counted_as_by_sort_and_uniq(uniq, tables):
    text = "".join(LINES)
    assert uniq(text, count=True) == shell("sort | uniq -c | sort -rn", text)


def test_equal_hashes_do_not_make_records_equal(uniq, monkeypatch):
    monkeypatch.setattr(kernels, "hash_entries", lambda _, __, hashes: hashes.fill(7))
    monkeypatch.setattr(SortLayout, "table_size", 9000)
    assert uniq("".join(LINES[:400])) == "".join(dict.fromkeys(LINES[:400]))


def test_records_may_be_larger_than_the_table(uniq, monkeypatch):
    monkeypatch.setattr(SortLayout, "table_size", 1000)
    lines = [f"{n % 3} {n} {'x' * 700 * (n % 5)}\n" for n in range(12)]
    assert uniq("".join(lines * 2)) == "".join(lines)
    latest = uniq("".join(lines), call=shuttle.sort, key="2,2nr", unique_by=1)
    assert latest == "".join(lines[:8:-1])


def test_a_chunk_with_few_repeats_combines_only_its_first_groups(uniq, monkeypatch):
    monkeypatch.setattr(groups, "_FIRST_GROUPS", 100)
    lines = [f"{n % 20_000}\n" for n in range(45_000)]
    assert uniq("".join(lines)) == "".join(lines[:20_000])
    assert uniq("".join(lines), count=True, top=1) == "      3 999\n"


def test_repeats_are_combined_before_the_shuffle(uniq, monkeypatch):
    pushed, push = [], tasks._push
    monkeypatch.setattr(tasks, "_push", lambda *args: (pushed.append(args[1].records), push(*args)))
    assert uniq("a\nb\nb\n" * 50_000, count=True) == " 100000 b\n  50000 a\n"
    assert sum(pushed) == 4


def test_a_lost_group_publishes_nothing(uniq, tmp_path, monkeypatch):
    blocks = tasks._blocks
    monkeypatch.setattr(tasks, "_blocks", lambda *args: list(blocks(*args))[1:])
    with pytest.raises(JobError, match="records went in"):
        uniq("".join(LINES))
    assert not (tmp_path / "output").exists()


def test_fields_and_case_choose_what_repeats(uniq):
    text = "1 GET  /a\n2 get /a x\n3 GET /b\n4 GET   /a\n"
    assert uniq(text, key="3,3") == "1 GET  /a\n3 GET /b\n"
    assert uniq(text, key=["3,3", "2,2"], count=True, top=2) == "      2 /a GET\n      1 /b GET\n"
    assert uniq(text, key="2,2", ignore_case=True, count=True) == "      4 GET\n"
    assert (
        uniq("a,1\0b,1\0a,2", key="1,1", field_separator=",", zero_terminated=True) == "a,1\0b,1\0"
    )
    assert uniq("a1b1a2", record_size=2, key_size=1) == "a1b1"
    assert uniq("3 1 3\n") == "3 1 3\n"
    assert uniq("") == uniq("", count=True) == ""


@FORMATS
@pytest.mark.parametrize("by", [None, ["name", "day"]])
def test_rows_repeat_as_in_pandas(through, format, by):
    assert through(shuttle.uniq, format, by=by) == FRAME.drop_duplicates(by).to_dict("list")


@FORMATS
def test_keys_are_counted_as_in_duckdb(through, format):
    query = "select name, id, count(*) as count from FRAME group by all order by 3 desc, 1 desc"
    ties = "id desc" if format == "parquet" else "id::text desc"
    expected = duckdb.sql(f"{query.replace('by all', 'by 1, 2')}, {ties}").df()
    assert through(shuttle.uniq, format, by=["name", "id"], count=True) == expected.to_dict("list")
    top = through(shuttle.uniq, format, by=["name", "id"], count=True, top=9)
    assert top == expected.head(9).to_dict("list")


@FORMATS
@pytest.mark.parametrize(
    ("by", "unique_by"), [(["id", "day:desc"], ["id"]), (["day:desc"], ["id", "name"])]
)
def test_unique_by_keeps_the_first_row_in_the_order_of_the_sort(
    through, tables, format, by, unique_by
):
    columns, ascending = [key.split(":")[0] for key in by], [":" not in key for key in by]
    expected = FRAME.sort_values(columns, ascending=ascending, kind="stable").drop_duplicates(
        unique_by
    )
    assert through(shuttle.sort, format, by=by, unique_by=unique_by) == expected.to_dict("list")


@pytest.mark.parametrize("format", ["csv", "jsonl"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": "9K", "batch_size": 2}])
def test_long_rows_stay_in_their_files_until_they_are_written(
    write, tmp_path, monkeypatch, tables, format, options
):
    """With a column from their folders, a blank line, a break in a cell and no last ending."""
    monkeypatch.setattr(chunks, "_PIECE", 2000)
    merge, merged = spans.KeptSpanSorter.merge, []
    monkeypatch.setattr(
        spans.KeptSpanSorter, "merge", lambda *a, **k: merged.append(1) or merge(*a, **k)
    )
    frame = FRAME[:1000].assign(name=lambda f: f.name.str.replace("\\", "") + "-" * 50)
    for part in (0, 1):
        own = frame[500 * part :][:500]
        text = (
            own.to_csv(index=False)
            if format == "csv"
            else own.to_json(orient="records", lines=True)
        )
        write(text + "\n" if part else text.rstrip(), f"in/part={part}/t.{format}")
    shuttle.uniq(tmp_path / "in", out := tmp_path / f"out.{format}", by="id", **options)
    found = pd.read_csv(out) if format == "csv" else pd.read_json(out, lines=True)
    expected = frame.assign(part=frame.index // 500).drop_duplicates("id")
    assert found.to_dict("list") == expected.to_dict("list")
    assert merged


IDS = {
    "integers": [
        0,
        *(sign * n * 10**e for sign in (1, -1) for n in range(1, 150) for e in (0, 70)),
    ],
    "text": [f"id-{'x' * (n % 20)}{n}" for n in range(600)],
}


@pytest.mark.parametrize(
    ("ids", "odd"),
    [*(("integers", odd) for odd in ("", "007", "7.0", "-0")), ("text", ""), ("text", "x" * 300)],
)
def test_groups_that_the_sort_brings_together_are_not_hashed(uniq, monkeypatch, ids, odd):
    """Unless two spellings may tie, of which the sample need not show any."""
    monkeypatch.setattr(layout, "MIB", 4096)  # for several chunks and partitions
    rng, hashed = random.Random(1), []
    rows = [(str(rng.choice(IDS[ids])), rng.randrange(9), n) for n in range(3000)]
    rows += [(odd, n, n) for n in (3, 4)] if odd else []
    sort = groups.GroupSorter.sort
    monkeypatch.setattr(groups.GroupSorter, "sort", lambda *a: hashed.append(1) or sort(*a))
    kept = {}
    for row in sorted(rows, key=lambda r: (r[0] if ids == "text" else Decimal(r[0]), -r[1])):
        kept.setdefault(row[0], row)
    text, expected = (
        "id,day,n\n" + "".join("{},{},{}\n".format(*row) for row in each)
        for each in (rows, kept.values())
    )
    options = {"by": ["id", "day:desc"], "unique_by": "id"}
    assert uniq(text, "t.csv", call=shuttle.sort, parallel=3, **options) == expected
    assert uniq.report.repeats == len(rows) - len(kept)
    assert bool(hashed) == bool(odd)


@pytest.mark.parametrize(
    ("ids", "kept", "sorter"),
    [
        ("8 7 8 -1 7", [3, 4, 2], "AdjacentSorter"),
        ('"b" "a" "b" "c" "c"', [1, 2, 4], "AdjacentSorter"),
        ('7 "7" 7 8', [2, 1, 3], "KeptSorter"),
        ('"a" null "" null', [0, 3, 2], "KeptSorter"),
        ('"a" - - "a"', [3, 2, 1], "KeptSorter"),
    ],
)
def test_json_ids_that_tie_need_not_repeat(uniq, monkeypatch, ids, kept, sorter):
    merge, used = groups.EntrySorter.merge, set()

    def watched(self, runs, final):
        used.add(type(self).__name__)
        return merge(self, runs, final)

    monkeypatch.setattr(groups.EntrySorter, "merge", watched)
    text = "".join(f'{{"n": {n}, "id": {id}}}\n' for n, id in enumerate(ids.split()))
    options = {"by": ["id", "n:desc"], "unique_by": "id"}
    lines = uniq(text.replace(', "id": -}', "}"), "t.jsonl", call=shuttle.sort, **options)
    assert [json.loads(line)["n"] for line in lines.splitlines()] == kept
    assert used == {sorter}


@needs_gnu_sort
@pytest.mark.parametrize(
    "flags", ["", "-r", "-k1b,1 -k2,2nr", "-r -k1b,1", "-k2,2nr", "-s -k2,2n", "-r -k3"]
)
def test_unique_by_on_lines_drops_from_what_gnu_sort_gives(write, capsys, flags):
    text = "".join(f"{row.id}  {row.day} {row.name[0]}\n" for row in FRAME.itertuples())
    assert run(["sort", str(write(text)), "--unique-by", "1", *flags.split()]) == 0
    assert capsys.readouterr().out == shell(f"sort {flags} | awk '!seen[$1]++'", text)


def test_cells_repeat_by_their_text_unless_a_modifier_reads_them(uniq):
    text = 'id,n\r\n7,a\r\n007,b\r\n"7",c\r\n,d\r\nNA,e\r\n,f'
    assert uniq(text, "t.csv", by="id") == "id,n\r\n7,a\r\n007,b\r\n,d\r\nNA,e\r\n"
    assert uniq(text, "t.csv", by="id:number", count=True) == "id,count\r\n7,3\r\n,3\r\n"
    options = {"call": shuttle.sort, "unique_by": "id"}
    assert uniq(text, "t.csv", by=["id:number", "n:desc"], **options) == 'id,n\r\n"7",c\r\n,f\r\n'
    assert uniq(text, "t.csv", **options) == "id,n\r\n7,a\r\n007,b\r\n,d\r\nNA,e\r\n"


@pytest.mark.parametrize("name", ["t.jsonl", "t"])
def test_json_lines_with_no_other_key_are_sorted_by_that_of_unique_by(uniq, name):
    rows = ['{"id": 10, "n": 2}\n', '{"id": 9}\n', '{"id": 10, "n": 1}\n']
    assert uniq("".join(rows), name, call=shuttle.sort, unique_by="id") == rows[1] + rows[0]


def test_counts_keep_the_table_s_dialect_and_get_a_name_of_their_own(uniq):
    text = 'count;b\n"x;y";1\n"x;y";2\nz;3\n'
    assert uniq(text, "t.csv", by="count", count=True) == 'count;count_\n"x;y";2\nz;1\n'
    assert uniq("a,1\na,1\n", "t.csv", no_header=True, count=True) == "a,1,2\n"


def test_json_values_repeat_only_if_their_types_do(uniq):
    values = ["7", '"7"', "7", "null", "null", '"\\ud800\\u0037"', "[1, {}]"]
    lines = [f'{{"a": {{"b": {value}}}}}\n' for value in values] + ["{}\n"] * 2
    text, kept = "".join(lines), "".join(lines[n] for n in (0, 1, 3, 5, 6, 7, 8))
    assert uniq(text, "t.jsonl", by="a.b") == kept
    assert uniq(text, "t.jsonl", call=shuttle.sort, by="a.b:text", unique_by="a.b").count("\n") == 7
    counts = [json.loads(e) for e in uniq(text, "t.jsonl", by="a.b", count=True).splitlines()]
    assert [(each["a.b"], each["count"]) for each in counts] == [
        (None, 4),
        (7, 2),
        ("\ud8007", 1),
        ([1, {}], 1),
        ("7", 1),
    ]


def test_parquet_says_only_the_order_that_it_has(tmp_path):
    rows = [{"id": n % 2, "s": {"x": "a"}, "l": [n % 3], "c": "u"} for n in range(9, 0, -1)]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(3, "c", table["c"].dictionary_encode())
    pq.write_table(table, source := tmp_path / "in.parquet")

    def written(call, **options):
        call(source, tmp_path / "out.parquet", **options)
        file = pq.ParquetFile(tmp_path / "out.parquet")
        order = file.metadata.row_group(0).sorting_columns
        return file.read().to_pylist(), [each.column_index for each in order]

    assert written(shuttle.uniq) == (rows[:6], [])
    assert written(shuttle.sort, by="c", unique_by="id") == (rows[:2], [3])
    counts = [{"c": "u", "s.x": "a", "count": 9}]
    assert written(shuttle.uniq, by=["c", "s.x"], count=True) == (counts, [])


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (shuttle.uniq, {"record_size": 2, "count": True}, "--count does not go with"),
        (shuttle.uniq, {"reverse": True}, "reverse"),
        (shuttle.sort, {"count": True}, "count"),
        (shuttle.sort, {"unique_by": "id"}, "takes a field's number"),
        (shuttle.sort, {"unique_by": 1, "record_size": 2}, "--unique-by does not go with"),
        (shuttle.sort, {"unique_by": 1, "unique": True}, "only one of"),
        (shuttle.sort, {"unique_by": 1, "merge": True}, "does not go with -m"),
        (shuttle.sort, {"unique_by": "c", "format": "csv"}, "no column 'c'"),
        (shuttle.sort, {"top": 0}, "--top takes"),
    ],
)
def test_what_cannot_be_done_is_refused(uniq, call, options, message):
    with pytest.raises(UsageError, match=message):
        uniq("a,b\n1,2\n", call=call, **options)


def test_a_json_key_that_no_line_has_is_refused(uniq):
    with pytest.raises((UsageError, InputError), match="no column 'ib'"):
        uniq('{"id": 1}\n', "t.jsonl", call=shuttle.sort, by="id", unique_by="ib")


def test_the_results_go_to_any_output(write, tmp_path):
    rows = "".join(f"{n % 5},{n},{'ab'[n % 2]}\n" for n in range(20))
    source = write(gzip.compress(f"id,n,day\n{rows}".encode()), "t.csv.gz")

    def query(name):
        return duckdb.sql(f"from '{tmp_path}/{name}' order by all").fetchall()

    options = {"by": ["id", "n:desc"], "unique_by": "id", "to": "parquet", "partition_by": "day"}
    shuttle.sort(source, tmp_path / "lake", **options)
    assert query("lake/*/*.parquet") == [(n % 5, n, "ab"[n % 2]) for n in range(15, 20)]
    shuttle.uniq(source, tmp_path / "days.parquet", by="day", count=True)
    assert query("days.parquet") == [("a", 10), ("b", 10)]
    shuttle.uniq(tmp_path / "lake", tmp_path / "days.jsonl", by="day", count=True)
    assert query("days.jsonl") == [("a", 2), ("b", 3)]
    shuttle.uniq(tmp_path / "days.jsonl", tmp_path / "days.csv", by="count", count=True)
    assert (tmp_path / "days.csv").read_text() == "count,count_\n3,1\n2,1\n"
    shuttle.uniq([tmp_path / "days.jsonl"] * 2, tmp_path / "both.csv")
    assert (tmp_path / "both.csv").read_text() == "day,count\nb,3\na,2\n"
    shuttle.shuf(source, tmp_path / "shards", shards=2, top=10, seed=1)
    assert [len(each.read_text().split()) for each in (tmp_path / "shards").glob("part*")] == [6, 6]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize(("call", "options"), [(shuttle.shuf, {"seed": 1}), (shuttle.uniq, {})])
def test_blank_lines_are_no_records_of_json_lines(write, tmp_path, call, options, output):
    lines, results = [f'{" " * (n % 2)}{{"n":{n}}}\n' for n in range(9)], []
    for text in ("".join(lines), "\n".join(lines) + " \t\r\n\n"):
        report = call(write(text, "in.jsonl"), tmp_path / output, **options)
        results.append((tmp_path / output).read_text())
    assert results[0] == results[1]
    assert (report.records, report.blank_rows) == (9, 10)


def test_a_record_of_several_lines_is_not_taken_for_several(uniq):
    table = 'a,b\n1,"x\nend"\n2,"y\nEND"\n'
    with pytest.raises(UsageError, match="--by COLUMN:nocase"):
        uniq(table, "t.csv", ignore_case=True)
    assert uniq(table, "t.csv", ignore_case=True, format="lines") == table.removesuffix('END"\n')
    for call in (shuttle.uniq, shuttle.shuf):
        with pytest.raises(InputError, match="value of several lines"):
            uniq('{\n "a": 1\n}\n{\n "a": 2\n}\n', "t.json", call=call)


def test_the_name_of_unique_by_shows_which_row_is_the_header(write, tmp_path):
    for day in (1, 2):
        write("name\nx\n", f"t/day={day}/0.csv")
    shuttle.sort(tmp_path / "t", tmp_path / "out.csv", by="day:desc", unique_by="name")
    assert (tmp_path / "out.csv").read_text() == "name,day\nx,2\n"


def test_counts_in_parquet_refuse_a_column_twice(tmp_path):
    FRAME.to_parquet(tmp_path / "t.parquet")
    with pytest.raises(UsageError, match="names a column twice"):
        shuttle.uniq(tmp_path / "t.parquet", tmp_path / "out", by=["name", "name"], count=True)
