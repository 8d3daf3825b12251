"""Sorts with one of the peers: `peer_sort.py PEER JOB`, where JOB is JSON.

They are told the types, and for lines not to look for quotes, as either would slow them down.
"""

import glob
import json
import os
import sys
import time
from types import SimpleNamespace

CORES = len(os.sched_getaffinity(0))


def polars(job, streaming):
    import polars as pl

    schema = {name: pl.Int64 if kind == "i" else pl.String for name, kind in job.types.items()}
    kind = {"jsonl": "ndjson", "parquet": "parquet"}.get(job.format, "csv")
    reading, writing = {"schema": schema}, {}
    if job.format == "parquet":
        reading, writing = {}, {"compression": "snappy"}
    elif kind == "csv":
        reading["separator"] = writing["separator"] = job.separator
    if job.format == "lines":
        reading |= {"has_header": False, "quote_char": None}
        writing |= {"include_header": False, "quote_style": "never"}
    if job.codec:
        writing["compression"] = job.codec
    source = sys.stdin.buffer.read() if job.source == "/dev/stdin" else job.source
    if streaming and job.types == {"c0": "s"}:
        frame = pl.scan_lines(source, name="c0")
    else:
        frame = getattr(pl, f"{'scan' if streaming or '*' in job.source else 'read'}_{kind}")
        frame = frame(source, **reading).lazy()
    frame = (frame.unique() if job.unique else frame).sort(pl.sql_expr(job.order.split(", ")))
    if streaming:
        getattr(frame, f"sink_{kind}")(job.target, **writing)
    else:
        getattr(frame.collect(engine="in-memory"), f"write_{kind}")(job.target, **writing)


def duckdb(job):
    import duckdb

    columns = {name: "BIGINT" if kind == "i" else "VARCHAR" for name, kind in job.types.items()}
    dialect = {"delim": job.separator, "header": job.format != "lines"}
    dialect |= {"quote": "", "escape": ""} if job.format == "lines" else {}
    named, text = (", ".join(f"{k}{sign}'{v}'" for k, v in dialect.items()) for sign in "= ")
    reading, writing = {
        "jsonl": (f"read_json($source, columns = {columns}, format = 'nd')", "format json"),
        "parquet": ("read_parquet($source)", "format parquet"),
    }.get(job.format) or (
        f"read_csv($source, columns = {columns}, auto_detect = false, {named})",
        f"format csv, {text}",
    )
    config = {"temp_directory": f"{job.scratch}/spill", "default_null_order": "nulls_first"}
    connection = duckdb.connect(
        config=config | ({"memory_limit": job.memory} if job.memory else {})
    )
    connection.execute("SET enable_progress_bar = false")
    connection.execute(
        f"COPY (SELECT {'DISTINCT' * job.unique} * FROM {reading} ORDER BY {job.order}) "
        f"TO $target ({writing}, use_tmp_file false)",
        {"source": job.source, "target": job.target},
    )


def clickhouse(job):
    import chdb

    kinds = {"i": "Int64", "s": "String"}
    columns = ", ".join(f"{name} {kinds[kind]}" for name, kind in job.types.items()) or "auto"
    reading = writing = {
        "csv": "CSVWithNames",
        "tsv": "TSVWithNames",
        "jsonl": "JSONEachRow",
        "parquet": "Parquet",
    }.get(job.format, "TSVRaw")
    settings = {
        "max_threads": CORES,
        "max_bytes_ratio_before_external_sort": 0,
        "output_format_json_quote_64bit_integers": 0,
        "output_format_parquet_compression_method": "'snappy'",
        "input_format_csv_trim_whitespaces": 0,
        "format_custom_field_delimiter": "','",
        "format_custom_escaping_rule": "'Raw'",
    }
    if job.format == "lines" and len(job.types) > 1:
        reading, writing = "CSV", "CustomSeparated"
    elif job.types == {"c0": "s"}:
        reading = "LineAsString"
    chdb.query(
        f"SELECT {'DISTINCT' * job.unique} * FROM file('{job.source}', {reading}, '{columns}') "
        f"ORDER BY {job.order} INTO OUTFILE '{job.target}' FORMAT {writing} "
        f"SETTINGS {', '.join(f'{name} = {value}' for name, value in settings.items())}"
    )


def datafusion(job):
    import datafusion

    kinds = {"i": "BIGINT", "s": "VARCHAR"}
    columns = ", ".join(f"{name} {kinds[kind]}" for name, kind in job.types.items())
    kind = {"jsonl": "JSON", "parquet": "PARQUET"}.get(job.format, "CSV")
    dialect = {"delimiter": job.separator, "has_header": job.format != "lines"}
    dialect |= {"newlines_in_values": True} if "text" in job.types else {}  # which stops splitting
    dialect = (
        dialect | ({"quote": "\x1e"} if job.format == "lines" else {}) if kind == "CSV" else {}
    )
    first = glob.glob(job.source)[0]
    packing = {"gz": "gzip", "zst": "zstd"}.get(first.rpartition(".")[2], "uncompressed")
    codec = "snappy" if kind == "PARQUET" else job.codec or "uncompressed"

    def stored(compression):
        options = (dialect | {"compression": compression}).items()
        listed = ", ".join(f"'format.{name}' '{value}'" for name, value in options)
        return f"STORED AS {kind} OPTIONS ({listed})"

    context = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(CORES))
    schema = "" if kind == "PARQUET" else f"({columns})"
    place = f"LOCATION '{job.source.removesuffix('*')}'"
    context.sql(f"CREATE EXTERNAL TABLE t {schema} {place} {stored(packing)}")
    query = f"SELECT {'DISTINCT' * job.unique} * FROM t ORDER BY {job.order}"
    context.sql(f"COPY ({query}) TO '{job.target}' {stored(codec)}").collect()


def daft(job):
    """On its local runner. Arrow writes the lines, as Daft's writer made a file for each."""
    import daft
    from pyarrow import csv

    plain = csv.WriteOptions(include_header=False, delimiter="\x1f", quoting_style="none")

    def sort():
        lines = daft.read_text(job.source, skip_blank_lines=False).sort("text")
        with open(job.target, "wb") as file:
            for batch in lines.to_arrow_iter():
                csv.write_csv(batch, file, plain)

    _time_the_second(sort)


def _time_the_second(sort):
    for _ in range(2):
        started = time.perf_counter()
        sort()
    print(time.perf_counter() - started)


def spark(job):
    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    from pyspark.sql import SparkSession

    config = {
        "spark.master": f"local[{CORES}]",
        "spark.driver.memory": "8g",
        "spark.local.dir": job.scratch,
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": 4 * CORES,
        "spark.shuffle.compress": "false",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    session = SparkSession.builder.config(map=config).getOrCreate()
    _time_the_second(
        lambda: session.read.text(job.source).sort("value").write.mode("overwrite").text(job.target)
    )
    session.stop()


if __name__ == "__main__":
    peer, job = sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2]))
    if peer.startswith("Polars"):
        polars(job, streaming=peer == "Polars")
    else:
        globals()[peer.lower()](job)
