"""Shuffles, drops repeats or counts with Polars or DuckDB: `peer_shuf_uniq.py PEER JOB`.

JOB is JSON. They are told the types, and for lines not to look for quotes. Where a job has
several usual queries, this is the one that took the least CPU time at 200 MiB.
"""

import json
import os
import sys
from types import SimpleNamespace


def polars(job, streaming):
    import polars as pl

    key, writing = job.by or "c0", {}
    if job.format == "lines":
        rows = pl.scan_lines(job.source, name="c0")
        writing = {"include_header": False, "quote_style": "never", "separator": " "}
    elif job.format != "parquet":
        schema = {name: pl.Int64 if kind == "i" else pl.String for name, kind in job.types.items()}
        rows = (pl.scan_csv if job.format == "csv" else pl.scan_ndjson)(job.source, schema=schema)
    else:
        rows, writing = pl.scan_parquet(job.source), {"compression": "snappy"}
    if job.job == "shuf" and streaming:
        rows = rows.with_row_index().sort(pl.col("index").hash(1)).drop("index")
    elif job.job == "shuf":
        rows = rows.collect().sample(fraction=1, shuffle=True, seed=1).lazy()
    elif job.job == "uniq":
        rows = rows.unique(key, keep="first", maintain_order=True)
    elif job.job == "count":
        rows = rows.group_by(key).len("count").sort("count", key, descending=True)
        rows = rows.select("count", key) if job.format == "lines" else rows
    else:
        is_latest = pl.col("updated") == pl.col("updated").max().over("id")
        rows = rows.filter(is_latest).unique("id").sort("id")
    kind = {"parquet": "parquet", "jsonl": "ndjson"}.get(job.format, "csv")
    if streaming:
        getattr(rows, f"sink_{kind}")(job.target, **writing)
    else:
        getattr(rows.collect(engine="in-memory"), f"write_{kind}")(job.target, **writing)


def duckdb(job):
    import duckdb

    columns = {name: "BIGINT" if kind == "i" else "VARCHAR" for name, kind in job.types.items()}
    dialect = {"header": True}
    if job.format == "lines":
        dialect = {"header": False, "delim": "\x1f", "quote": "", "escape": ""}
    named, text = (", ".join(f"{k}{sign}'{v}'" for k, v in dialect.items()) for sign in "= ")
    rows = f"read_csv('{job.source}', columns = {columns}, auto_detect = false, {named})"
    writing, key = f"format csv, {text}", job.by or "c0"
    if job.format == "parquet":
        rows, writing = f"read_parquet('{job.source}')", "format parquet"
    if job.format == "jsonl":
        rows = f"read_json('{job.source}', columns = {columns}, format = 'nd')"
        writing = "format json"
    counted = f"{key}, count" if job.by else "count || ' ' || c0"
    first = f"SELECT c0 FROM {rows} WITH ORDINALITY GROUP BY c0 ORDER BY min(ordinality)"
    if job.by:
        first = f"FROM t WHERE rowid IN (SELECT min(rowid) FROM t GROUP BY {key}) ORDER BY rowid"
    rank = "row_number() OVER (PARTITION BY id ORDER BY updated DESC)"
    query = {
        "shuf": f"FROM {rows} ORDER BY random()",
        "uniq": first,
        "count": f"SELECT {counted} FROM (SELECT {key}, count(*) AS count FROM {rows} GROUP BY 1) "
        f"ORDER BY count DESC, {key} DESC",
        "latest": f"FROM {rows} QUALIFY {rank} = 1 ORDER BY id",
    }[job.job]
    connection = duckdb.connect(config={"temp_directory": f"{os.path.dirname(job.target)}/spill"})
    connection.execute("SET enable_progress_bar = false")
    if job.job == "uniq" and job.by:
        connection.execute(f"CREATE TABLE t AS FROM {rows}")
    connection.execute(f"COPY ({query}) TO '{job.target}' ({writing}, use_tmp_file false)")


if __name__ == "__main__":
    peer, job = sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2]))
    if peer == "DuckDB":
        duckdb(job)
    else:
        polars(job, streaming=peer == "Polars")
