"""Keys as order-preserving bytes. `spec.py` says what a key is, and `encode.py` makes the bytes."""
