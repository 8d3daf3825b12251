"""A column has one order, however it is cut into chunks, and every hint about it is true."""

import csv
import io
import random
import re
import shlex
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

import shuttle
from shuttle.errors import DisorderError, InputError, UsageError

CHUNKED = pytest.mark.parametrize("chunk_size", [None, 16])
MARKERS = "NA|N/A|NaN|null|NULL|None|\\N|.|..|-|:|: |: c|#N/A|#DIV/0!|#NAME?|#WERT!|#UNKNOWN!|"


def as_csv(cells):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([("k", "n"), *((cell, 0) for cell in cells)])
    return text.getvalue()


@pytest.fixture
def column(sort, write):
    """Sorts cells, given with bars between them, as the column `k`. Keeps the report's notes."""

    def column(cells, by="k", **options):
        output = sort(write(as_csv(cells.split("|")), "t.csv"), by=by, **options).decode()
        column.notes = [note.partition("t.csv, ")[2] for note in sort.report.notes]
        return "|".join(row[0] for row in list(csv.reader(io.StringIO(output)))[1:])

    return column


def backwards(cells):
    return "|".join(cells.split("|")[::-1])


@CHUNKED
@pytest.mark.parametrize("values", ["3.5|12|100", "2 Jan 2025|1 Feb 2025", "9:05|10:00"])
def test_null_markers_among_values_are_empty_cells(column, values, chunk_size):
    cells = f"{MARKERS}|{values}"
    assert column(cells, chunk_size=chunk_size) == f"{values}|{MARKERS}"
    assert column(cells, "k:desc", chunk_size=chunk_size) == f"{backwards(values)}|{MARKERS}"
    assert column(f"{values}|{MARKERS}", "k:nulls-first", chunk_size=chunk_size) == cells
    assert column.notes == []


@pytest.mark.parametrize(
    ("by", "value"), [("k:number", "5"), ("k:date", "2025-01-01"), ("k:date=%d%b%Y", "01JAN2025")]
)
def test_null_markers_fit_any_type(column, by, value):
    assert column(f"NA|#REF!|{value}", f"{by}:desc") == f"{value}|NA|#REF!"


def test_null_markers_among_words_are_words(column):
    assert column("NA|ZA|DE|None|US") == "DE|NA|None|US|ZA"


def test_null_adds_markers(column):
    assert column("-999|7| missing |3", null=["-999", "missing"]) == "3|7|-999| missing "
    assert column.notes == []
    assert column("b|Unknown|a", null="Unknown") == "a|b|Unknown"
    assert column("-999|7|NA|-999", null="-999", unique=True) == "7|-999|NA"


@CHUNKED
@pytest.mark.parametrize(
    ("values", "noun"),
    [("2|3.5|12", "number"), ("2 Jan 2025|1 Feb 2025|1 Apr 2025", "date"), ("9:05|10:00", "time")],
)
def test_strays_go_last_both_ways_and_a_note_names_the_first(column, values, noun, chunk_size):
    cells = f"{backwards(values)}||pending|pending"
    assert column(cells, chunk_size=chunk_size) == f"{values}|pending|pending|"
    output = column(cells, "k:desc", chunk_size=chunk_size)
    assert output == f"{backwards(values)}|pending|pending|"
    line = values.count("|") + 4
    assert column.notes == [
        f"line {line}: 'pending' in column 'k' is not a {noun}, so it goes last, with 1 more"
    ]


@CHUNKED
@pytest.mark.parametrize(
    "cells",
    [
        "00af31|0e1234|12e345|3b0c11|987654",
        "100000|12345a|200000|900000",
        "10|1a2b|9|a07f3|b1",
        "100 Elm Rd|12 Main St|3 Oak Ave",
        "1-URGENT|10-LOW|2-HIGH",
        "1 Low|2 Medium|3 High",
        "10|9|abc|def|ghi",
    ],
)
def test_a_column_that_is_not_plainly_values_is_text_throughout(column, cells, chunk_size):
    expected = "|".join(sorted(cells.split("|")))
    assert column(backwards(cells), chunk_size=chunk_size) == expected
    assert column(cells, "k:desc", chunk_size=chunk_size) == backwards(expected)


@pytest.mark.parametrize("digits", [4, 7, 32])
@pytest.mark.parametrize("padded", [False, True])
def test_random_hex_ids_are_text(column, digits, padded):
    rng = random.Random(digits)
    ids = [f"{rng.getrandbits(4 * digits):0{digits * padded}x}" for _ in range(400)]
    assert column("|".join(ids), chunk_size="2K") == "|".join(sorted(ids))
    assert column.notes == []


def test_late_rows_can_overturn_what_the_first_showed(column):
    numbers, words = list(map(str, range(300))), [f"w{n}" for n in range(301)]
    assert column("|".join(numbers + words), chunk_size=500) == "|".join(sorted(numbers + words))
    words = ["w"] * 100
    assert column("|".join(words + numbers), chunk_size=500) == "|".join(numbers + words)


def test_the_note_on_a_column_of_text_gives_the_key_for_numbers(column):
    column("10|9|abc|def|ghi")
    (key,) = re.findall(r"sorted as text.* --by (\S+)", *column.notes)
    assert column("10|9|abc|def|ghi", key) == "9|10|abc|def|ghi"


@pytest.mark.parametrize(
    "cells",
    [
        "12:00 AM|9am|9:05|9:05:00.5|10:00:00|12:30 pm|1:15 PM|1:16 p.m.|25:10:00|100:00:00",
        "3:20|12:01|45:10",
        "Fri Jan  1 02:00:00 EST 2027|Fri Jan  1 07:30:00 UTC 2027|Fri Jan  1 09:00:00 CET 2027",
        "Thu Dec 31 11:00:00 PM +03 2026|Sat Jan  2 01:54:38 2027|Mon Feb 1 01:00:00 2027 +0100",
        "Thu 31 Dec 2026 11:00:00 PM EST|Sat  2 Jan 01:54:38 GMT 2027",
        "Jan  2 01:54:38|Jan 10 00:00:00|Feb 29 23:00:00|Dec 31 01:00:00",
        "2026-03-08 01:30 CST|2026-03-08 08:00 UTC|2026-03-08 03:30 CDT",
        "2026-03-08 9:30 IST|2026-03-08 10:00 IST",
        "9 kg|12 kg|100 kg",
    ],
)
def test_times_and_numbers_of_one_unit_sort_by_value(column, cells):
    assert column(backwards(cells)) == cells
    assert column.notes == []


@pytest.mark.parametrize("zone", ["UTC0", "EST5EDT,M3.2.0,M11.1.0", "<+0545>-5:45"])
@pytest.mark.parametrize("flags", [[], ["-R"], ["-Iseconds"]])
def test_what_date_prints_sorts_by_time(column, zone, flags):
    start = datetime(2025, 11, 2, 4, tzinfo=UTC)  # two hours before New York's clocks go back
    moments = "".join(f"{start + timedelta(minutes=25 * n**3 / 9)}\n" for n in range(70))
    printed = subprocess.run(
        ["date", "-f", "-", *flags],
        input=moments,
        env={"TZ": zone, "LC_ALL": "C"},
        capture_output=True,
        text=True,
        check=True,
    )
    cells = "|".join(printed.stdout.splitlines())
    assert column(backwards(cells)) == cells


@pytest.mark.parametrize("cell", ["12.4 p", "12.4p", "12*", "12 (e)", "<12", "12 kg", "12.4 km/h"])
def test_a_number_with_a_flag_stops_the_sort_until_the_key_says_how(column, cell):
    cells = f"100|{cell}|9.9|: "
    with pytest.raises(InputError, match=f"line 3: '{re.escape(cell)}' .* a flag or unit"):
        column(cells)
    assert column(cells, "k:flagged:desc") == f"100|{cell}|9.9|: "
    assert column(cells, "k:strays-last") == f"9.9|100|{cell}|: "


@pytest.mark.parametrize(
    ("cells", "by", "cause", "outputs"),
    [
        (
            "100|12 p|9|20",
            "k",
            "a flag or unit",
            ["9|12 p|20|100", "9|20|100|12 p", "9|12 p|20|100", "100|12 p|20|9"],
        ),
        ("100|12 m2|9", "k", "more after it", ["9|100|12 m2", "9|12 m2|100", "100|12 m2|9"]),
        ("100|12 p|9", "k:number", "not a number", ["9|12 p|100", "9|100|12 p"]),
        ("10|a b|9|", "k:number", "not a number", ["9|10|a b|"] * 2),
        ("soon|2025-01-01", "k:date", "not a date", ["2025-01-01|soon"] * 2),
        ("soon|1.2.25", "k:date=%d.%m.%y", "not a date like", ["1.2.25|soon"] * 2),
        (
            "2026-01-01 09:00 CST|2026-01-01T10:00:00Z",
            "k",
            "several zones are called CST",
            [
                "2026-01-01T10:00:00Z|2026-01-01 09:00 CST",
                "2026-01-01 09:00 CST|2026-01-01T10:00:00Z",
            ],
        ),
        ("9:00 PST|8:00 GMT", "k", "called PST", ["8:00 GMT|9:00 PST"] * 2),  # as in Manila
        ("9:00 IST|8:00 GMT", "k", "called IST", ["9:00 IST|8:00 GMT", "8:00 GMT|9:00 IST"]),
        ("45:10|9:03:20", "k", "minutes and seconds", ["9:03:20|45:10", "45:10|9:03:20"]),
        (
            "2/3/2025|10/1/2025|3/2/2025",
            "k:date",
            "the day or the month first",
            [
                "10/1/2025|3/2/2025|2/3/2025",
                "2/3/2025|3/2/2025|10/1/2025",
                "10/1/2025|2/3/2025|3/2/2025",
            ],
        ),
        ("1,234|5|20", "k", "decimals or thousands", ["5|20|1,234", "1,234|5|20", "1,234|20|5"]),
    ],
)
def test_each_hint_does_what_it_says(column, cells, by, cause, outputs):
    with pytest.raises(InputError, match=cause) as caught:
        column(cells, by)
    hints = re.findall(r"--(by|null)[ =]('.*?'|\S*[^\s,])", str(caught.value))
    followed = [column(cells, **{"by": by, name: shlex.split(text)[0]}) for name, text in hints]
    assert followed == outputs


def test_unique_keeps_numbers_whose_units_differ(column):
    assert column("5 kg|5 g|5 kg|3", "k:flagged", unique=True) == "3|5 g|5 kg"


def test_a_hint_keeps_the_direction_under_reverse(column):
    with pytest.raises(InputError, match="give --by k:flagged to"):
        column("9|12 p|100", reverse=True)
    assert column("9|12 p|100", "k:flagged", reverse=True) == "100|12 p|9"


def test_with_no_key_flags_and_units_do_not_stop_the_sort(column):
    assert column("100|12 p|9|50 m2", by=(), header=1) == "9|12 p|100|50 m2"
    assert "'12 p' and its like sort by their numbers alone" in column.notes[0]


def test_check_and_merge_take_the_same_order(sort, write):
    ids = write(as_csv(["00af31", "12e345", "3b0c11", "987654"]), "ids.csv")
    shuttle.sort(ids, by="k", check=True)
    with pytest.raises(DisorderError):
        shuttle.sort(write(as_csv(["NA", "12", "3"]), "na.csv"), by="k:desc", check=True)
    one, other = write(as_csv(["12", "NA"]), "1.csv"), write(as_csv(["30", "4", "x"]), "2.csv")
    merged = sort(one, other, by="k:desc", merge=True).decode()
    assert merged == as_csv(["30", "12", "4", "x", "NA"])


@CHUNKED
@pytest.mark.parametrize(
    ("name", "listing"),
    [
        ("order.txt", "chr2\nchr10\nchrX\nchrM\n"),
        ("excel.txt", "\ufeffchr2\r\n\r\n chr10 \r\nchrX\r\nchr2\r\nchrM"),
        ("genome.fa.fai", "chr2\t9\t6\nchr10\t8\t22\nchrX\t7\t37\nchrM\t6\t50\n"),
        ("hg38.chrom.sizes", "chr2 9\nchr10 8\nchrX 7\nchrM 6\n"),
    ],
)
def test_order_sorts_as_a_file_lists(column, write, name, listing, chunk_size):
    by, cells = f"k:order={write(listing, name)}", "chrM||un10|chr10|un9|chrX|chr2"
    assert column(cells, by, chunk_size=chunk_size) == "chr2|chr10|chrX|chrM|un9|un10|"
    assert re.fullmatch(f"line 4: 'un10' .* is not in .*{name}, so .* with 1 more", *column.notes)
    assert column(cells, f"{by}:desc", chunk_size=chunk_size) == "chrM|chrX|chr10|chr2|un10|un9|"


def test_order_can_ignore_case(column, write):
    listing = write("Low\nHigh\n")
    assert column("HIGH|low|high", f"k:order={listing}:nocase") == "low|HIGH|high"


@pytest.mark.parametrize(
    ("listing", "problem"),
    [
        ("1\n2\n", "no value of column 'k' is in .*; the first is 'chr2'"),
        ("\n", "lists no values"),
        ("chr1\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_an_order_that_cannot_be_meant_is_an_error(column, write, listing, problem):
    with pytest.raises(InputError, match=problem):
        column("chr2|chr1", f"k:order={write(listing)}")


def test_an_order_needs_its_file(column, tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt"):
        column("a|b", f"k:order={tmp_path}/absent.txt")
    with pytest.raises(UsageError, match="names no file"):
        column("a|b", "k:order=")


@pytest.mark.parametrize("encoding", ["euc-jp", "cp932", "utf-16"])
@pytest.mark.parametrize("list_is_utf8", [False, True])
def test_order_and_null_match_in_the_encoding_of_the_table(sort, write, encoding, list_is_utf8):
    listing = write("南\n北\n".encode("utf-8" if list_is_utf8 else encoding))
    table = write(as_csv(["北", "不明", "南"]).encode(encoding), "t.csv")
    output = sort(table, by=f"k:order={listing}:nulls-first", null="不明", encoding=encoding)
    assert output.decode(encoding) == as_csv(["不明", "南", "北"])
