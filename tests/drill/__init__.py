"""The fault drill. `python -m tests.drill --help` says how to run it at length."""
