"""The working directory and the Dask config, as they were when a background call was made."""

import os
import site
import sys
from contextvars import ContextVar
from typing import Any

_directory: ContextVar[str | None] = ContextVar("shuttle-directory", default=None)
_config: ContextVar[dict[str, Any] | None] = ContextVar("shuttle-config", default=None)


def remember() -> None:
    """Keep both for the rest of this context, whatever the caller goes on to change."""
    _directory.set(directory())
    _config.set(_copy_groups(whole_config()))


def _copy_groups(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy_groups(inner) for key, inner in value.items()}
    return value


def directory() -> str:
    return _directory.get() or os.getcwd()


def whole_config() -> dict[str, Any]:
    """The Dask config. It is empty, and spares the time to import Dask, if nobody has set a key."""
    if (kept := _config.get()) is not None:
        return kept
    if "dask" not in sys.modules and not _may_be_configured():
        return {}
    import dask.config

    return dask.config.config


def _may_be_configured() -> bool:
    return any(name.startswith("DASK_") for name in os.environ) or any(
        map(os.path.exists, usual_folders())
    )


def usual_folders() -> set[str]:
    """Where Dask looks for config files, if no variable tells it."""
    prefixes = {"/", sys.prefix, *site.PREFIXES}
    personal = os.path.expanduser("~/.config/dask")
    return {personal, *(os.path.join(prefix, "etc/dask") for prefix in prefixes)}


def configured(key: str) -> Any:
    """The value of a key in the Dask config, or None."""
    if not (config := whole_config()):
        return None
    import dask.config

    return dask.config.get(key, None, config=config)
