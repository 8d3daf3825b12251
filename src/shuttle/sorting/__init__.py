"""`shuttle sort`. Start reading at `plan.py`."""
