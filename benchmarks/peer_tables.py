"""Sorts a table with Polars or DuckDB: `peer_tables.py PEER INPUT OUTPUT KEY...`.

The types of the columns are given, so that neither spends time on inferring them.
"""

import sys

TYPES = {"region": str, "customer": str, "id": int, "quantity": int, "note": str}


def polars(source, target, keys, streaming):
    import polars as pl

    kind = source.rpartition(".")[2].replace("jsonl", "ndjson")
    reading = {} if kind == "parquet" else {"schema": pl.Schema(TYPES)}
    writing = {"compression": "snappy"} if kind == "parquet" else {}
    frame = getattr(pl, f"{'scan' if streaming else 'read'}_{kind}")(source, **reading).sort(keys)
    getattr(frame, f"{'sink' if streaming else 'write'}_{kind}")(target, **writing)


def duckdb(source, target, keys):
    import duckdb

    columns = {name: "BIGINT" if kind is int else "VARCHAR" for name, kind in TYPES.items()}
    kind = source.rpartition(".")[2].replace("jsonl", "json")
    reading = {
        "csv": f"read_csv($source, columns = {columns}, header = true, auto_detect = false)",
        "json": f"read_json($source, columns = {columns}, format = 'newline_delimited')",
        "parquet": "read_parquet($source)",
    }[kind]
    connection = duckdb.connect(config={"temp_directory": f"{target}.spill"})
    connection.execute("SET enable_progress_bar = false")
    connection.execute(
        f"COPY (FROM {reading} ORDER BY {', '.join(keys)}) TO $target (format {kind})",
        {"source": source, "target": target},
    )


if __name__ == "__main__":
    peer, source, target, *keys = sys.argv[1:]
    if peer == "duckdb":
        duckdb(source, target, keys)
    else:
        polars(source, target, keys, streaming=peer == "polars-streaming")
