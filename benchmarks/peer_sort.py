"""Sorts delimited text with Polars or DuckDB: `peer_sort.py PEER INPUT OUTPUT TYPES KEY`.

TYPES has a letter for each column, `s` for text and `i` for integers. KEY is a column's index.
Neither peer is asked to look for quotes, headers or types, which would slow it down.
"""

import sys


def polars(source, target, types, key, separator, streaming):
    import polars as pl

    schema = {f"c{i}": pl.Int64 if kind == "i" else pl.String for i, kind in enumerate(types)}
    reading = {"has_header": False, "separator": separator, "quote_char": None, "schema": schema}
    writing = {"include_header": False, "separator": separator, "quote_style": "never"}
    if streaming:
        pl.scan_csv(source, **reading).sort(f"c{key}").sink_csv(target, **writing)
    else:
        pl.read_csv(source, **reading).sort(f"c{key}").write_csv(target, **writing)


def duckdb(source, target, types, key, separator):
    import duckdb

    columns = {f"c{i}": "BIGINT" if kind == "i" else "VARCHAR" for i, kind in enumerate(types)}
    options = f"header false, delimiter '{separator}', quote '', escape ''"
    connection = duckdb.connect(config={"temp_directory": f"{target}.spill"})
    connection.execute("SET enable_progress_bar = false")
    connection.execute(
        f"COPY (FROM read_csv($source, columns = {columns}, auto_detect = false, header = false, "
        f"delim = '{separator}', quote = '', escape = '') ORDER BY c{key}) TO $target ({options})",
        {"source": source, "target": target},
    )


if __name__ == "__main__":
    peer, *arguments = sys.argv[1:]
    arguments.append("," if len(arguments[2]) > 1 else "\x1f")
    if peer == "duckdb":
        duckdb(*arguments)
    else:
        polars(*arguments, streaming=peer == "polars-streaming")
