"""`shuttle compile`: fill the cache of kernels, by running a small job of each kind."""

import gzip
import importlib.util
import logging
import tempfile
from pathlib import Path
from typing import Any

from shuttle.cli.help import subcommand

_WORDS = "".join(f"{n * 7919 % 1009}.5 Word{n % 7}\n" for n in range(3000))
_WIDE_NUMBERS = "".join(f"{n * 7919 % 1009 * 10**12}\n" for n in range(3000))
_NARROW_NUMBERS = "".join(f"{n % 7}\n" for n in range(30_000))
_TABLE = "name,amount,day,at\n" + '"a ""b""\nc",1.5,2026-01-02,9:05\nd2,1e400,2025-03-04,\n' * 600
_JSON = '{"name": "a\\n", "amount": 1.5}\n{"name": "b", "amount": 2}\n' * 600
_COLUMNS = [
    "name",
    "amount",
    "day",
    "at",
    "name:text",
    "name:natural",
    "name:nocase",
    "day:date=%Y-%m-%d",
]

_SORTS: list[tuple[str, str, dict[str, Any]]] = [
    ("txt", _WORDS, {}),
    ("txt", _WORDS, {"key": [f"1,1{kind}" for kind in "nghVMfdR"], "unique": True}),
    ("txt", _WIDE_NUMBERS, {"numeric_sort": True}),
    ("txt", _WIDE_NUMBERS, {"format": "numbers", "unique": True}),
    ("txt", _NARROW_NUMBERS, {"format": "numbers"}),
    ("txt", f"1 {10**30}\n" * 900, {"format": "numbers"}),
    ("bin", "0123456789" * 3000, {"format": "records", "record_size": 100, "key_size": 10}),
    ("csv", _TABLE, {"by": _COLUMNS}),
    ("jsonl", _JSON, {"by": ["name", "amount"]}),
]


@subcommand(
    "compile", examples=["shuttle compile", "NUMBA_CACHE_DIR=/var/cache/shuttle shuttle compile"]
)
def command() -> None:
    """Compile every kernel now, so that no job has to wait for that."""
    import dask.config

    logging.getLogger("shuttle.kernels.jit").setLevel(logging.ERROR)  # its notice is for jobs
    here = dask.config.set({"scheduler-address": None, "shuttle": {}})  # no cluster, and no store
    with here, tempfile.TemporaryDirectory() as folder:
        for extension, text, options in _SORTS:
            source = Path(folder, f"sample.{extension}")
            source.write_text(text)
            _sort(source, options)
        for extension, text in (("csv", _TABLE), ("jsonl", _JSON)):
            source = Path(folder, extension, "year=1", f"sample.{extension}")
            source.parent.mkdir(parents=True)
            source.write_text(text)
            _sort(source.parents[1], {"by": "year"})
        (order := Path(folder, "order.txt")).write_text("d2\n")
        _sort(Path(folder, "sample.csv"), {"by": [f"name:order={order}", "amount"], "null": "?"})
        _sort(_parquet(Path(folder, "sample.parquet")), {"by": ["name", "amount"]})
        _group_and_shuffle(Path(folder))
        _convert(Path(folder))
    if importlib.util.find_spec("pandas"):
        from shuttle.dataframe.warm_up import compile_kernels

        compile_kernels()


def _sort(source: Path, options: dict[str, Any]) -> None:
    from shuttle.sorting.api import sort

    output = source.with_name(f"sorted-{source.name}")
    sort(source, output, **options)
    sort(source, output, chunk_size="8K", batch_size=2, parallel=1, **options)
    if source.suffix == ".txt":
        sort(output, check=True, **options)


def _group_and_shuffle(folder: Path) -> None:
    from shuttle.sorting.api import shuf, sort, uniq

    source, output = folder / "distinct.txt", folder / "output"
    source.write_text("".join(f"{n}\n" for n in range(40_000)))  # so that a hash table grows
    uniq(source, output, parallel=1)
    shuf(source, output, top=1)
    (rows := folder / "long.csv").write_text(
        "n,text\n" + "".join(f"{n},{'a' * 99}\n" for n in range(99))
    )
    uniq(rows, output, by="n")
    sort(rows, output, by="n", unique_by="n")
    uniq(folder / "sample.txt", output, key="1,1", count=True)
    for name in ("sample.csv", "sample.jsonl", "sample.parquet"):
        uniq(folder / name, folder / f"counted-{name}", by="name", count=True)


def _convert(folder: Path) -> None:
    from shuttle.sorting.api import compact

    (table := folder / "typed.csv").write_text("n,m,x,day,text\n1,2,1.5,2026-01-02,a\n,,,,\n")
    (nested := folder / "nested.jsonl").write_text('{"n": 1, "object": {"list": [1.5]}}\n')
    for source in (table, nested):
        parts = folder / f"parts-of-{source.stem}"
        compact(source, parts, to="parquet", partition_by="n")
        compact(parts, folder / "converted.jsonl")
    (large := folder / "large.gz").write_bytes(gzip.compress(40 * _WORDS.encode(), 0))
    compact(large, folder / "output")


def _parquet(path: Path) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = ["b", "a", None] * 24_000  # enough for several pages
    rows = range(len(names))
    pq.write_table(pa.table({"name": names, "amount": rows, "text": list(map(str, rows))}), path)
    return path
