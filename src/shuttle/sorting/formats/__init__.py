"""The kinds of record that can be sorted: one file each, and a row in `choose.py`."""
