"""The commands. Each parses its arguments, calls the Python API and prints."""
