"""The dashboard tier: a link in the bar of Dask's dashboard, and the addresses of its pages."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urljoin

from distributed import Scheduler
from distributed.comm.addressing import get_address_host
from distributed.utils import format_dashboard_link

from shuttle._dask.core import has_page, page_prefix
from shuttle._dask.tiers import DASHBOARD

_PLAIN_HOME = "info/main/workers.html"


def _status_app(scheduler: Scheduler) -> Any:
    """None without bokeh, or with `--no-dashboard`."""
    apps = (getattr(each, "applications", {}) for each in scheduler.http_application.applications)
    return next((each["/status"].application for each in apps if "/status" in each), None)


@contextmanager
def linking_to(scheduler: Scheduler, page: str) -> Iterator[None]:
    """Have the dashboard's bar link to `page`, if there is a dashboard."""
    if (app := _status_app(scheduler)) and DASHBOARD.is_usable():
        # All of its pages share the variables of their template, which each has as an argument.
        for variables in getattr(app.handlers[0]._func, "args", ()):
            if isinstance(variables, dict) and "pages" in variables:
                DASHBOARD.apply(scheduler, variables, "pages", [*variables["pages"], page])
    try:
        yield
    finally:
        DASHBOARD.undo(scheduler)


def home_page(scheduler: Scheduler) -> str | None:
    """Dask's own first page, relative to the prefix."""
    if _status_app(scheduler):
        return "status"
    return _PLAIN_HOME if has_page(scheduler, _PLAIN_HOME) else None


def serves_every_interface(scheduler: Scheduler) -> bool:
    return vars(scheduler.http_server)["address"] in ("0.0.0.0", "::")


def url_of(scheduler: Scheduler, page: str) -> str:
    """Where people find `page`, going by `distributed.dashboard.link` as Dask's own log does."""
    host, port = get_address_host(scheduler.address), scheduler.services["dashboard"].port
    link, prefix = f"http://{host}:{port}/", page_prefix(scheduler)
    with suppress(KeyError):  # it names a variable that the environment lacks
        link = format_dashboard_link(host, port)
    return urljoin(link, page if f"{prefix}/" in link else f"{prefix.lstrip('/')}/{page}")
