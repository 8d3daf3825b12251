"""Settings under `shuttle.*` in the Dask config: one frozen dataclass a section."""
