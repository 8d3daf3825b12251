"""Numbers, binary records and headers, alone and over many chunks."""

import random

import pytest

from shuttle.errors import InputError, UsageError

CHUNKED = pytest.mark.parametrize("chunk_size", [None, 97])


@CHUNKED
def test_one_line_of_integers_is_sorted_as_numbers_with_no_flag(sort, chunk_size):
    values = random.Random(0).choices(range(-500, 10_000), k=400)
    output = sort(" ".join(map(str, values)), chunk_size=chunk_size)
    assert output.decode() == " ".join(map(str, sorted(values))) + "\n"
    assert (sort.report.format, sort.report.records) == ("numbers", 400)


@pytest.mark.parametrize(
    "text", ["3 10 2", "3 10 2\n", " 3\t10  2 \r\n", "3 10 2\n\n", "\ufeff3 10 2\r\n"]
)
def test_a_line_of_integers_is_found_however_it_was_saved(sort, text):
    assert sort(text) == b"2 3 10\n"


def test_rows_of_integers_stay_lines_however_long(sort):
    first, second = b"2 1 " * 50_000 + b"\n", b"1 2\n"
    assert sort(first + second) == second + first
    assert sort("3 10 2\n", format="lines") == b"3 10 2\n"
    assert sort("3 10 x\n") == b"3 10 x\n"


@CHUNKED
@pytest.mark.parametrize("reverse", [False, True])
def test_numbers_of_any_length_and_spelling_keep_their_text(sort, chunk_size, reverse):
    tokens = [str(n) for n in range(100, 200)]
    tokens += [
        "007",
        "+8",
        "-09",
        "6",
        *(str(sign * (10**39 + n)) for n in (1, 2) for sign in (1, -1)),
    ]
    random.Random(0).shuffle(tokens)
    text = "".join(token + [" ", "\r\n", "\t\t", "\n \f"][i % 4] for i, token in enumerate(tokens))
    output = sort(text, format="numbers", chunk_size=chunk_size, reverse=reverse)
    assert output.decode() == " ".join(sorted(tokens, key=int, reverse=reverse)) + "\n"


def test_one_odd_number_that_the_sample_misses_is_still_kept_as_written(sort):
    lines = [b"%d\n" % n for n in range(200_000)]
    expected = b"".join([*lines[:8], b"7.5\n", *lines[8:]])
    lines.insert(0, b"7.5\n")
    assert sort(b"".join(lines), numeric_sort=True, chunk_size="400K") == expected


@CHUNKED
@pytest.mark.parametrize("token", ["1.5", "x", "-", "1-", "1,000"])
def test_a_token_that_is_no_integer_is_an_error_with_its_offset(sort, write, chunk_size, token):
    path = write("12 " * 200 + token + " 7", "bad")
    with pytest.raises(InputError, match=f"bad: '{token}' at offset 600 is not an integer"):
        sort(path, format="numbers", chunk_size=chunk_size)


@CHUNKED
def test_repeated_numbers_can_be_dropped(sort, chunk_size):
    assert sort("5 1 " * 200, unique=True, chunk_size=chunk_size) == b"1 5\n"
    assert sort(" \n" * 200, format="numbers", chunk_size=chunk_size) == b""


@pytest.mark.parametrize("chunk_size", [None, 4321])
@pytest.mark.parametrize("reverse", [False, True])
def test_binary_records_sort_by_their_key_and_ties_keep_their_order(sort, chunk_size, reverse):
    rng = random.Random(1)
    keys = [rng.randbytes(10) for _ in range(100)]
    records = [rng.choice(keys) + rng.randbytes(90) for _ in range(500)]
    options = {"record_size": 100, "key_size": 10, "reverse": reverse, "chunk_size": chunk_size}
    output = sort(b"".join(records[:77]), b"".join(records[77:]), format="records", **options)
    assert output == b"".join(sorted(records, key=lambda record: record[:10], reverse=reverse))


def test_a_partial_binary_record_is_refused(sort):
    with pytest.raises(InputError, match="the record at offset 200 has 50 bytes, not 100"):
        sort(bytes(250), format="records", record_size=100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "records"}, "needs --record-size"),
        ({"record_size": 4, "key_size": 5}, "--key-size must be from 1 to the record size, 4"),
        ({"format": "numbers", "key": "2"}, "--key does not go with --format numbers"),
        ({"format": "xml"}, "--format must be one of lines, "),
        ({"unique": "no"}, "unique= takes bool, not 'no'"),
        ({"by": {"a": "desc"}}, "by= takes str or int or list, not"),
        ({"parallel": "2"}, "parallel= takes int"),
        ({"encoding": "rot13"}, "--encoding rot13 is unknown"),
        ({"revers": True}, "did you mean reverse"),
        ({"batch_size": 1}, "--batch-size: must be a whole number of at least 2"),
        ({"buffer_size": "lots"}, "'lots' is not a size"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(sort, options, message):
    with pytest.raises(UsageError, match=message):
        sort("a\n", **options)


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_header_lines_stay_on_top_once(sort, chunk_size):
    output = sort("z\ny\nc\na\n", "", "z\r\ny\r\nb", "z\ny", header=2, chunk_size=chunk_size)
    assert output == b"z\ny\na\nb\nc\n"


def test_a_marked_header_may_run_to_thousands_of_lines(sort):
    header = b"".join(b"##contig=<ID=%d>\n" % n for n in range(20_000, 0, -1))
    output = sort(header + b"b\n#late\na\n", b"!\n", header_prefix="#")
    assert output == header + b"!\n#late\na\nb\n"


def test_inputs_with_different_headers_are_refused(sort):
    with pytest.raises(InputError, match=r"the header of .*input-1 differs from that of .*input-0"):
        sort("name\nb\n", "a\nc\n", header=1)
