"""Conversion, partitioning and compaction, beside DuckDB and Polars. All must give the same rows.

`python -m benchmarks.tables PEER CASE SOURCE TARGET` runs one peer. Peers are told the types of
text, which shuttle must find out, and keep the order of rows where shuttle's is that of the input.
"""

import gzip
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

SIZES = ["200M", "2G"]
_TOOLS = ["shuttle", "DuckDB", "Polars"]
_FILES = {"csv.gz": 32, "parquet": 500, "csv": 1, "jsonl": 1}
_NEW_YEAR, _MONTH = 1_798_761_600_000, 30 * 86_400_000  # milliseconds
_TYPES = {
    "id": "BIGINT",
    "updated_at": "TIMESTAMP",
    "day": "DATE",
    "region": "VARCHAR",
    "customer": "VARCHAR",
    "amount": "DOUBLE",
    "note": "VARCHAR",
}


class Case(NamedTuple):
    source: str
    command: str
    target: str
    latest: bool = False  # keeps the latest row of each id


_LAKE = "sort --by id --by updated_at:desc --unique-by id --to parquet --partition-by day"
CASES = {
    "lake: .csv.gz to latest rows, partitioned Parquet": Case("csv.gz", _LAKE, "days", latest=True),
    "compact 500 Parquet files": Case("parquet", "compact --file-size 256M", "files"),
    "compact Parquet, partitioned": Case("parquet", "compact --partition-by day", "days"),
    "compact .csv.gz to Parquet": Case("csv.gz", "compact", "all.parquet"),
    "compact CSV to Parquet": Case("csv", "compact", "all.parquet"),
    "compact JSON Lines to Parquet": Case("jsonl", "compact", "all.parquet"),
    "compact Parquet to CSV": Case("parquet", "compact", "all.csv"),
}


def run(bench):
    from benchmarks import measure  # which the peers should not wait for

    measure.print_header(measure.FIGURES, *_TOOLS, measure.RATIO)
    for name in filter(bench.cases.search, CASES):
        timings = _compare(bench, name)
        ratio = measure.peer_ratio(timings, _TOOLS[1:])
        measure.print_row(name, *measure.cells(timings, _TOOLS), ratio)


def _compare(bench, name):
    from benchmarks.measure import SHUTTLE, time_process

    case, outputs = CASES[name], {}
    source, target = _generate(bench.folder, case.source, bench.size), bench.folder / case.target
    ours = [SHUTTLE, *case.command.split(), "--quiet", "-o", target]
    _remove(target)
    # This compiles the kernels, of which one is only for large .gz files.
    is_packed = case.source == "csv.gz"
    small = min(source.iterdir()) if is_packed else _generate(bench.folder, case.source, 3_000_000)
    time_process([*ours, small])
    peer = [sys.executable, "-m", __name__]
    commands = {
        tool: [*ours, source] if tool == "shuttle" else [*peer, tool, name, source, target]
        for tool in filter(bench.tools.search, _TOOLS)
    }
    timings = bench.alternate(
        commands,
        lambda _: _remove(target),
        lambda tool: outputs.update({tool: _fingerprint(target)}),
    )
    for path in [target] if bench.keeps_inputs else [target, source]:
        _remove(path)
    if len(set(outputs.values())) > 1:
        sys.exit(f"the outputs differ: {outputs}")
    return timings


def _generate(folder, kind, size):
    """A folder of rows that take `size` bytes as CSV: a month of updates, two for each id."""
    import numpy as np
    import polars as pl

    from benchmarks import data

    if (path := folder / f"updates-{size}-{kind.replace('.', '-')}").exists():
        return path
    (staged := path.with_name(f"staged-{path.name}")).mkdir(exist_ok=True)
    rng, total, files = np.random.default_rng(2027), size // 120, _FILES[kind]
    batches = max(files, 32)
    for batch in range(batches):
        first, end = (total * each // batches for each in (batch, batch + 1))
        ticks = _NEW_YEAR + np.arange(first, end) * _MONTH // total
        time = pl.Series(ticks).cast(pl.Datetime("ms"))
        rows = data.sales(rng, first, end - first).with_columns(
            id=rng.integers(0, total // 2, end - first),
            updated_at=time,
            day=time.dt.date(),
            amount=rng.integers(1, 100_000, end - first) / 100,
        )
        rows, name = rows.select(*_TYPES), staged / f"{batch * files // batches:03}.{kind}"
        if kind == "parquet":
            rows.write_parquet(name, compression="snappy")
            continue
        with (partial(gzip.open, compresslevel=6) if kind == "csv.gz" else open)(
            name, "ab"
        ) as file:
            stamp = {"include_header": not file.tell(), "datetime_format": "%F %T%.3f"}
            file.write(
                (rows.write_ndjson() if kind == "jsonl" else rows.write_csv(**stamp)).encode()
            )
    return staged.rename(path)


def _remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _fingerprint(path):
    import duckdb

    files = f"{path}/**/*.parquet" if path.is_dir() else path
    cells = ", ".join(f"{name}::{kind}" for name, kind in _TYPES.items())
    return duckdb.sql(f"select count(*), sum(hash({cells})) from '{files}'").fetchall()[0]


def _duckdb(case, source, target):
    import duckdb

    files = f"'{source}/*'"
    rows = {
        "parquet": f"read_parquet({files})",
        "jsonl": f"read_json({files}, columns = {_TYPES}, format = 'nd')",
    }.get(case.source, f"read_csv({files}, columns = {_TYPES}, header = true, auto_detect = false)")
    query = f"from {rows}"
    if case.latest:  # quicker than DISTINCT ON, arg_max or QUALIFY, and no two times are equal
        latest = "select id, max(updated_at) as updated_at from t group by id"
        query = (
            f"with t as materialized ({query}) from t semi join ({latest}) using (id, updated_at)"
        )
    how = {
        "days": "format parquet, partition_by (day)",
        "files": "format parquet, file_size_bytes '256MB'",
    }.get(case.target, f"format {target.suffix[1:]}")
    config = {"temp_directory": f"{target}-spill", "preserve_insertion_order": not case.latest}
    connection = duckdb.connect(config=config)
    connection.execute("set enable_progress_bar = false")
    connection.execute(f"copy ({query}) to '{target}' ({how})")


def _polars(case, source, target):
    import polars as pl

    kinds = {"BIGINT": pl.Int64, "TIMESTAMP": pl.Datetime("us"), "DATE": pl.Date}
    kinds |= {"VARCHAR": pl.String, "DOUBLE": pl.Float64}
    schema = {name: kinds[kind] for name, kind in _TYPES.items()}
    scan = {"parquet": pl.scan_parquet, "jsonl": partial(pl.scan_ndjson, schema=schema)}
    rows = scan.get(case.source, partial(pl.scan_csv, schema=schema))(f"{source}/*")
    if case.latest:
        rows = rows.filter(pl.col("updated_at") == pl.col("updated_at").max().over("id"))
    if case.target == "all.csv":
        rows.sink_csv(target)
        return
    places = {
        "days": partial(pl.PartitionBy, key="day", include_key=False),
        "files": partial(pl.PartitionBy, approximate_bytes_per_file=256 << 20),
    }
    rows.sink_parquet(places.get(case.target, Path)(target), compression="snappy")


if __name__ == "__main__":
    peer, case, *paths = sys.argv[1:]
    {"DuckDB": _duckdb, "Polars": _polars}[peer](CASES[case], *map(Path, paths))
