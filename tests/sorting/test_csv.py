"""Delimited tables, as people save them."""

import csv
import io
import random
import tracemalloc

import pandas as pd
import pytest

import shuttle
from shuttle.errors import DisorderError, InputError, UsageError
from shuttle.sorting import chunks, request

CHUNKED = pytest.mark.parametrize("chunk_size", [None, 23])
SALES = "region,amount\nwest,10\neast,9.5\nwest,007\neast,1e3\nwest,\n"
BY_AMOUNT = "region,amount\nwest,007\neast,9.5\nwest,10\neast,1e3\nwest,\n"


@CHUNKED
def test_rows_are_sorted_by_named_columns_and_keep_their_text(table, chunk_size):
    assert table(SALES, by="amount", chunk_size=chunk_size) == BY_AMOUNT
    output = table(SALES, by=["region", "amount:desc"], chunk_size=chunk_size)
    assert output == "region,amount\neast,1e3\neast,9.5\nwest,10\nwest,007\nwest,\n"


def test_the_order_is_that_of_pandas(table):
    rng = random.Random(0)
    words = ["", "a", "B", 'say "hi"', "x,y", "two\nlines", "é"]
    frame = pd.DataFrame(
        [(rng.choice(words) or None, rng.randrange(-40, 40) / 4, row) for row in range(3000)],
        columns=["word", "value", "row"],
    )
    output = table(frame.to_csv(index=False), by=["word:desc", "value"], chunk_size="5K")
    expected = frame.sort_values(["word", "value"], ascending=[False, True], kind="stable")
    assert output == expected.to_csv(index=False)


STYLES = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "BOM and quotes": lambda text: '\ufeff"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    "a title": lambda text: "Sales, by region, for 2026\n\n" + text,
    "a padded title": lambda text: "amount,\n,\n" + text,
    "a sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "another case": lambda text: text.replace("amount", " AMOUNT "),
    "trailing delimiters": lambda text: text.replace("\n", ",\n").replace("amount,", "amount"),
}


@CHUNKED
@pytest.mark.parametrize("style", STYLES)
def test_a_file_saved_another_way_gives_the_same_order(table, style, chunk_size):
    saved, expected = STYLES[style](SALES), STYLES[style](BY_AMOUNT)
    assert table(saved, by="amount", name="T.CSV", chunk_size=chunk_size) == expected
    assert table(saved.rstrip("\r\n"), by="amount", chunk_size=chunk_size) == expected


@CHUNKED
def test_blank_lines_are_no_rows_unless_there_is_one_column(table, sort, chunk_size):
    spaced = SALES.replace("east", "\n \r\neast") + "\n"
    assert table(spaced, by="amount", chunk_size=chunk_size) == BY_AMOUNT
    assert sort.report.blank_rows == 5
    assert table("n\n10\n\n9\n", by="n", chunk_size=chunk_size) == "n\n9\n10\n\n"


TRICKY_ROWS = [
    '7,"a\n1,looks like a row\n2,""and this""\n"\n',
    '3,5" nail\n',
    '5,"""\n"""\r\n',
    '4,a"b"\n',
    '1,"' + "long, " * 30 + '\n,"\n',
    '"6",""\n',
    '2,"x" y"\n',
]


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 3, 5, 17, 63, 64, 65, 130])
def test_quotes_are_followed_exactly_at_any_chunk_size(table, chunk_size):
    output = table("id,text\n" + "".join(TRICKY_ROWS), by="id", chunk_size=chunk_size)
    assert output == "id,text\n" + "".join(sorted(TRICKY_ROWS, key=lambda row: row.strip('"')))


def test_rows_and_cells_are_those_that_the_csv_module_finds(table, monkeypatch):
    for seed in range(150):
        rng = random.Random(seed)
        monkeypatch.setattr(chunks, "_PIECE", rng.choice([1, 9, 100, 1 << 20]))

        def cell(rng=rng):
            text = "".join(rng.choices('ab",\n', k=rng.choice([0, 1, 3, 70])))
            plain = "c" + text.replace(",", "").replace("\n", "")
            return rng.choice([plain, '"d' + text.replace('"', '""') + '"'])

        rows = [f"{cell()},{cell()}\n" for _ in range(rng.randrange(1, 30))]
        expected = sorted(rows, key=lambda row: next(csv.reader(io.StringIO(row)))[1])
        options = {"by": "2:text", "no_header": True, "delimiter": ","}
        assert table("".join(rows), **options) == "".join(expected), seed
        if seed % 5 == 0:
            assert table("".join(rows), chunk_size=41, **options) == "".join(expected), seed


@CHUNKED
@pytest.mark.parametrize("later", ["3,c\n", '3,"c"\n'])
def test_an_unclosed_quote_is_an_error_with_its_file_and_line(table, chunk_size, later):
    broken = 'id,text\n1,"a\n"\n2,"b\n' + later + "4,d\n" * 9
    with pytest.raises(InputError, match=r"0t.csv, line 4: this quote is never closed"):
        table(broken, 'id,text\n5,"e"\n', by="id", chunk_size=chunk_size)


@CHUNKED
def test_a_row_with_too_many_cells_is_an_error_and_one_with_too_few_has_empty_ones(
    table, chunk_size
):
    with pytest.raises(InputError, match="line 7: this row has more cells than the table's 2"):
        table(SALES + "east,1,234\n", by="amount", chunk_size=chunk_size)
    assert table("a,b\nx\ny,1\n", by="b", chunk_size=chunk_size) == "a,b\ny,1\nx\n"


@CHUNKED
def test_many_inputs_share_one_header(table, chunk_size):
    output = table("a,b\n3,x", "", '\ufeff"a","b"\r\n1,y\r\n', "a,b", by="a", chunk_size=chunk_size)
    assert output == "a,b\n1,y\r\n3,x\n"
    with pytest.raises(InputError, match=r"header of .*1t.csv differs .*\['b', 'a'\]"):
        table("a,b\n1,2\n", "b,a\n1,2\n", by="a")


def test_with_no_key_all_columns_count_from_the_left(table):
    assert table("a,b\nx,10\nx,9\nw,11\n") == "a,b\nw,11\nx,9\nx,10\n"
    assert table("a\tb\nx\t10\nx\t9\n", name="t.tsv", reverse=True) == "a\tb\nx\t10\nx\t9\n"


@pytest.mark.parametrize("text", ["2,b\n1,a\n", "name,city\nbob,oslo\n", "x,NA\ny,1\n"])
def test_a_first_row_that_could_be_data_is_asked_about(table, text):
    with pytest.raises(UsageError, match=r"line 1 could be a header or data; give --header 1 "):
        table(text, by=1)
    assert table(text, by=1, header=1) == text
    assert table(text, by=1, no_header=True) == "".join(sorted(text.splitlines(keepends=True)))


def test_gnu_flags_mean_plain_lines(table):
    assert table(SALES, key="2", field_separator=",").endswith("region,amount\n")
    with pytest.raises(UsageError, match="--key does not go with --format csv"):
        table(SALES, key="2", by="amount")


@pytest.mark.parametrize(
    ("text", "by", "message"),
    [
        (SALES, "amont", "has no column 'amont'; its columns are 'region', 'amount'"),
        (SALES, "3", "has no column '3'"),
        ("a,A,b\n1,2,3\n", "a ", "several columns called 'a '; use --by 1 or 2"),
        ("1,5;2\n3,5;4\n", "1", "could be separated by comma or by semicolon; give --delimiter"),
        (SALES.encode("utf-16"), "amount", "give --encoding utf-16$"),
        (SALES.encode("utf-16-be"), "amount", "give --encoding utf-16-be"),
        ("größe,x\n1,2\n".encode("latin-1"), "größe", "name its --encoding"),
    ],
)
def test_what_cannot_be_known_is_refused_with_the_cause(table, text, by, message):
    with pytest.raises(shuttle.ShuttleError, match=message):
        table(text, by=by)


def test_legacy_text_passes_through(sort, write):
    path = write("größe,ort\n10,Köln\n9,Gießen\n".encode("cp1252"), "t.csv")
    output = sort(path, by="Größe", encoding="cp1252")
    assert output == "größe,ort\n9,Gießen\n10,Köln\n".encode("cp1252")


def test_marked_lines_stay_on_top_and_the_last_may_name_the_columns(table):
    top = "##format=x\n" * 3000 + "#CHROM\tPOS\n"
    output = table(
        top + "chr10\t1\nchr2\t5\n", by="#CHROM:natural", header_prefix="#", name="t.vcf"
    )
    assert output == top + "chr2\t5\nchr10\t1\n"


@pytest.mark.parametrize("chunk_size", [None, "300K"])
def test_one_date_in_the_whole_column_settles_how_all_are_read(table, chunk_size):
    rows = "02/01/2025,x\n01/02/2025,x\n" * 30_000
    output = table("day,x\n12/25/2025,x\n" + rows, by="day", chunk_size=chunk_size)
    assert (
        output
        == "day,x\n" + "01/02/2025,x\n" * 30_000 + "02/01/2025,x\n" * 30_000 + "12/25/2025,x\n"
    )
    with pytest.raises(InputError, match=r"line 2: '02/01/2025' in column 'day' is ambiguous"):
        table("day,x\n" + rows, by="day", chunk_size=chunk_size)


@CHUNKED
def test_unique_keeps_the_first_row_of_each_key_and_says_so(table, sort, chunk_size):
    output = table(SALES, by="region", unique=True, reverse=True, chunk_size=chunk_size)
    assert output == "region,amount\nwest,10\neast,9.5\n"
    assert sort.report.notes == ("dropped 3 of 5 rows, as they repeat a key",)


@CHUNKED
def test_unique_takes_two_spellings_for_one_value_only_if_the_key_has_a_type(table, chunk_size):
    text, options = 'id\n7\n1.10\n007\n1.1\n"7"\n10\n', {"unique": True, "chunk_size": chunk_size}
    assert table(text, **options) == "id\n1.1\n1.10\n007\n7\n10\n"
    assert table(text, by="id:number", **options) == "id\n1.10\n7\n10\n"
    assert table("a,b\n07,y\n7,x\n7,X\n", by=["a", "b:nocase"], **options) == "a,b\n7,x\n07,y\n"


def test_tables_can_be_checked_and_merged(table, write):
    assert shuttle.sort(write(BY_AMOUNT, "a.csv"), by="amount", check=True).records == 5
    with pytest.raises(DisorderError, match=r"b.csv:5: disorder: 9,c"):
        shuttle.sort(write('n,t\n10,"a\nb"\n\n9,c\n', "b.csv"), by="n", check=True)
    assert table("n\n2\n10\n", "n\n3\n9\n", by="n", merge=True) == "n\n2\n3\n9\n10\n"


@pytest.mark.parametrize("title", ["Date,2025-01-05,\n", "Date,2025-01-05,noon\n"])
def test_a_title_that_holds_the_name_is_not_the_header(table, title):
    top = title + "id,date,amount\n"
    output = table(top + "1,2025-03-01,5\n2,2025-01-01,7\n", by="date")
    assert output == top + "2,2025-01-01,7\n1,2025-03-01,5\n"


@pytest.mark.parametrize("value", ["3", "c"])
def test_a_wrong_name_that_is_a_value_does_not_make_its_row_the_header(table, value):
    with pytest.raises(
        UsageError, match=r"no column 'type'; its columns are 'kind', 'n'; if line 3"
    ):
        table(f"kind,n\nzeta,{value}\ntype,{value}\na,{value}\n", by="type")


@pytest.mark.parametrize("text", ["z,\nbob,high\nc,5\na,3\n", "z,?\nc,5\n", "z,unknown\nc,5\n"])
def test_rows_that_could_be_data_are_never_left_on_top(table, text):
    with pytest.raises(UsageError, match="could be a header or data"):
        table(text)


@CHUNKED
def test_ditto_marks_in_tsv_do_not_glue_rows_together(table, chunk_size):
    text, options = 'a\tb\nz\t"\ny\t1\nc\t"\nb\t2\n', {"by": "a", "chunk_size": chunk_size}
    with pytest.raises(InputError, match=r"line 2: this quote .* give --no-quotes or --quotes"):
        table(text, **options)
    assert table(text, quotes=False, **options) == 'a\tb\nb\t2\nc\t"\ny\t1\nz\t"\n'
    assert table(text, quotes=True, **options) == 'a\tb\nb\t2\nz\t"\ny\t1\nc\t"\n'
    assert table('a\tb\nz\t"two\nlines"\nb\t2\n', **options) == 'a\tb\nb\t2\nz\t"two\nlines"\n'


def test_keys_may_come_in_any_collection(table):
    for by in (iter(["amount"]), pd.Index(["amount"]), pd.Series([2]).to_numpy()):
        assert table(SALES, by=by) == BY_AMOUNT


def test_a_year_can_name_a_column(table):
    assert table("name,2024\na,10\nb,9\n", by=2024) == "name,2024\nb,9\na,10\n"


def test_a_wide_table_takes_memory_for_its_cells_and_not_for_its_keys(table):
    header = ",".join(f"c{n}" for n in range(1000)) + "\n"
    rows = ["1," * 999 + f"{n}\n" for n in range(100)]
    table(header + rows[0])  # compiles
    tracemalloc.start()
    output = table(header + "".join(rows[::-1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output == header + "".join(rows)
    assert peak < 60_000_000


def test_rows_above_a_later_header_are_not_dropped_as_a_title(table):
    with pytest.raises(InputError, match="the lines above it look like rows"):
        table("name,n\nzed,1\n", "bob,2\nname,n\ncy,3\n", by="name")
    assert (
        table("May\nname,n\nz,1\n", "June\nname,n\nc,3\n", by="name") == "May\nname,n\nc,3\nz,1\n"
    )


@pytest.mark.parametrize("text", ["id,role\nx,y\n\nid,city\nz,a\n", "id,n\nz,A1\n\nid,x\nb,3\n"])
def test_two_lines_that_could_be_the_header_are_asked_about(table, text):
    with pytest.raises(UsageError, match="give --header 1 or --header 4"):
        table(text, by="id")


def test_a_header_that_comes_again_does_not_hold_rows_back(table):
    text = "id,n\n9,n/a\nid,n\n2,3\n1,4\n"
    assert table(text, by="id:strays-last") == "id,n\n1,4\n2,3\n9,n/a\nid,n\n"


def test_a_table_with_no_quoted_line_break_is_read_once(table, sort):
    rows = [f'"a, {n % 7}",{n}\n' for n in range(100)]
    output = table("name,n\n" + "".join(rows), by="n:desc", chunk_size=200)
    assert output == "name,n\n" + "".join(reversed(rows))
    assert set(sort.report.tasks) == {"sort", "merge"}


@pytest.mark.parametrize("chunk_size", [7, 20, 31, 45])
def test_quoted_line_breaks_that_the_sample_misses_are_found(table, sort, monkeypatch, chunk_size):
    monkeypatch.setattr(request, "rows_look_like_lines", lambda *_: True)
    rows = ["3,a\n", '1,"b\n9,looks like a row\n8,too,wide,by,far\n7,and this\n0,x"\n', "2,c\n"]
    output = table("n,text\n" + "".join(rows), by="n", chunk_size=chunk_size)
    assert output == "n,text\n" + "".join(sorted(rows))
    assert "survey" in sort.report.tasks


def test_one_file_does_not_close_the_quote_of_another(table, monkeypatch):
    monkeypatch.setattr(request, "rows_look_like_lines", lambda *_: True)
    files = 'n,text\n1,"open\n', 'n,text\n2,shut"\n' + "3,c\n" * 20
    with pytest.raises(InputError, match=r"0t\.csv, line 2: this quote is never closed"):
        table(*files, by="n", chunk_size=40)


@pytest.mark.parametrize(
    ("rows", "options", "line"),
    [
        ("10\n9\nx\ny\nz\n", {}, 3),  # in order as text, which it is until the other file joins it
        ("7\n007\n7\n", {"unique": True}, 3),  # or the repeat would stay
        ("".join(f"{n % 9000:04}\n" for n in range(9001)), {"buffer_size": "4M"}, 9002),
    ],
    ids=["text", "repeats", "long"],
)
def test_a_merge_refuses_rows_that_are_out_of_order(write, tmp_path, rows, options, line):
    files = write(f"n\n{rows}", "a.csv"), write("n\n1\n2\n3\n4\n5\n", "b.csv")
    with pytest.raises(InputError, match=f"a.csv, line {line}: it is out of order"):
        shuttle.sort(files, tmp_path / "out.csv", by="n", merge=True, **options)
    assert not (tmp_path / "out.csv").exists()
