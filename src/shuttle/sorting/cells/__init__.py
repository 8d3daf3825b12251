"""Table keys: `spec.py` says what one is, `reading.py` settles doubts, `encode.py` makes bytes."""
