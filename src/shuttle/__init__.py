"""Shuffle, sort and move data too big for one process, on Dask."""

__version__ = "0.1.0"
