"""What the sort is measured on."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import data


@dataclass(frozen=True)
class Case:
    """`flags` are shuttle's and, for lines, GNU sort's. `order` says the same in SQL, if it can.

    The peers that take SQL see a line as the column `c0`, or with `types` as `c0`, `c1`…: `s` is
    text and `i` an integer. `packing` is how the input comes, and `suffix` ends the output's name.
    A `tight` case has a tenth of the input's size for its memory.
    """

    generator: Callable
    flags: str = ""
    order: str | None = "c0"
    types: str = "s"
    format: str = "lines"
    packing: str = "file"
    suffix: str = ""
    tight: bool = False


def _table(generator, format, *keys, **more):
    flags = " ".join(f"--by={key}" for key in keys)
    return Case(generator, flags, ", ".join(keys), format=format, **more)


_NUMBER = "CAST(c0 AS DOUBLE), c0"
_THREE = "region", "quantity", "id"
CASES = {
    "random lines": Case(data.random_lines),
    "log lines": Case(data.log_lines),
    "already sorted": Case(data.log_lines, packing="sorted"),
    "nearly sorted": Case(data.late_lines),
    "reversed": Case(data.log_lines, packing="reversed"),
    "20 distinct lines": Case(data.few_lines),
    "Zipf words": Case(data.zipf_lines),
    "200 bytes of shared prefix": Case(data.prefixed_lines),
    "lines of 1 to 6 bytes": Case(data.short_lines),
    "lines of 20 to 200 kB": Case(data.long_lines),
    "real text": Case(data.real_text),
    "5,000 files": Case(data.log_lines, packing="files"),
    "int64, -n": Case(data.int64_lines, "-n", types="i"),
    "small integers, -n": Case(data.small_integer_lines, "-n", types="i"),
    "decimals, -n": Case(data.decimal_lines, "-n", _NUMBER),
    "floats, -g": Case(data.float_lines, "-g", _NUMBER),
    "sizes, -h": Case(data.size_lines, "-h", None),
    "versions, -V": Case(data.version_lines, "-V", None),
    "months, -k1,1M -k2,2n": Case(data.month_lines, "-k1,1M -k2,2n", None),
    "any case, -f": Case(data.zipf_lines, "-f", "UPPER(c0), c0"),
    "a number field, -k3,3n": Case(data.sales_lines, "-t, -k3,3n", "c2", "ssiis"),
    "a text field, -k2,2": Case(data.sales_lines, "-t, -k2,2", "c1", "ssiis"),
    "binary records": Case(data.binary_records, "--record-size=100 --key-size=10", None),
    "unique, -u": Case(data.zipf_lines, "-u"),
    "merge of 8 files, -m": Case(data.log_lines, "-m", None, packing="runs"),
    "check, -c": Case(data.log_lines, "-c", None, packing="sorted"),
    "pipe in and out": Case(data.log_lines, packing="pipe"),
    "from gzip": Case(data.log_lines, packing="gz"),
    "from BGZF": Case(data.log_lines, packing="bgz"),
    "from zstd": Case(data.log_lines, packing="zst"),
    "to gzip": Case(data.log_lines, suffix=".gz"),
    "to zstd": Case(data.log_lines, suffix=".zst"),
    "CSV, a number": _table(data.sales, "csv", "id"),
    "CSV, text": _table(data.sales, "csv", "customer"),
    "CSV, three keys": _table(data.sales, "csv", *_THREE),
    "CSV, quoted, a date": _table(data.reviews, "csv", "time"),
    "CSV, 100 columns": _table(data.wide, "csv", "id"),
    "CSV, TPC-H": _table(data.lineitem, "csv", "l_shipdate", "l_orderkey", "l_linenumber"),
    "CSV, 40 gzip files": _table(data.sales, "csv", "id", packing="drops"),
    "CSV, gzip to gzip": _table(data.sales, "csv", "id", packing="gz", suffix=".gz"),
    "TSV, text": _table(data.sales, "tsv", "customer"),
    "JSON Lines, a number": _table(data.sales, "jsonl", "id"),
    "JSON Lines, text": _table(data.sales, "jsonl", "customer"),
    "JSON Lines, three keys": _table(data.sales, "jsonl", *_THREE),
    "Parquet, a number": _table(data.sales, "parquet", "id"),
    "Parquet, text": _table(data.sales, "parquet", "customer"),
    "Parquet, three keys": _table(data.sales, "parquet", *_THREE),
    "Parquet, 100 columns": _table(data.wide, "parquet", "id"),
    "beyond memory, random lines": Case(data.random_lines, tight=True),
    "beyond memory, equal lines": Case(data.equal_lines, tight=True),
    "beyond memory, CSV": _table(data.sales, "csv", "id", tight=True),
    "beyond memory, JSON Lines": _table(data.sales, "jsonl", "id", tight=True),
    "beyond memory, Parquet": _table(data.sales, "parquet", "id", tight=True),
}
