"""Copying between stores. `plan` is the whole job, and `api` the way in."""
