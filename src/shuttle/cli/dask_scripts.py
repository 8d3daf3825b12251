"""`dask-scheduler` and `dask-worker`, which Dask itself no longer installs."""


def scheduler() -> None:
    from distributed.cli.dask_scheduler import main

    main()


def worker() -> None:
    from distributed.cli.dask_worker import main

    main()
