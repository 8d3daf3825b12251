"""Parquet: rows are turned into records of bytes, sorted like any others, and turned back."""
