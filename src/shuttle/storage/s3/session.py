"""s3fs's client, which decides who asks and where, and its arguments.

It makes the control calls. For calls that carry bytes it only prepares a `Template`, as its own
requests take several times the CPU of libcurl's.
"""

import base64
import hashlib
import inspect
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

from aiobotocore.session import AioSession
from botocore import UNSIGNED, xform_name
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.utils import get_environ_proxies, parse_timestamp
from fsspec.asyn import sync
from fsspec.config import apply_config
from s3fs import S3FileSystem

from shuttle.settings.base import unknown_name
from shuttle.settings.sections import StorageSettings
from shuttle.storage.s3.signing import Signer
from shuttle.storage.store import Location, S3Endpoint
from shuttle.system import system_bundle

ANY_KEY = "shuttle-any-key"
"""Stands for the key in a template."""

# botocore renews credentials at least 30 s before they expire.
_TEMPLATE_SECONDS = 10
# A body has a signed checksum, so it need not be hashed again.
_SIGNING = {"client_config": Config(s3={"payload_signing_enabled": False})}
_prepared: ContextVar[SimpleNamespace | None] = ContextVar("shuttle-s3-prepared", default=None)
Sign: TypeAlias = Callable[[str, dict[str, str]], dict[str, str]]  # from a URL and its headers
_OF_S3FS = set(inspect.signature(S3FileSystem.__init__).parameters) - {"self", "kwargs"}
_OF_SESSION = set(inspect.signature(AioSession).parameters)
# These shape the caches, the open files and the event loop of s3fs, none of which are used.
_UNUSED = {
    *("asynchronous", "cache_regions", "default_block_size", "listings_expiry_time", "loop"),
    *("local_expiry_check", "max_concurrency", "max_paths", "skip_instance_cache"),
    "use_listings_cache",
}
_WHO = ("anon", "key", "secret", "token", "username", "password", "profile", "session")
_CLIENT_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_VARIABLES = {
    "key": ("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY"),
    "secret": ("AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY"),
    "token": ("AWS_SECURITY_TOKEN", "AWS_SESSION_TOKEN"),
}
_CONNECTIONS = 64


class _PreparedError(Exception):
    """Stops a call once it is prepared, before it is sent."""


@dataclass(frozen=True)
class Template:
    """A request as s3fs would send it, but for its key."""

    prefix: str  # the URL up to the key
    headers: Mapping[str, str]
    sign: Sign
    proxy: str
    expires: float


class S3Session:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        # The usual parser takes most of the time of a listing.
        parsers = arguments["session"].get_component("response_parser_factory")
        parsers.set_parser_defaults(timestamp_parser=_parse_time)
        self.fs = S3FileSystem(**arguments, skip_instance_cache=True)
        self._client = self.fs.connect()
        self.config = self._client.meta.config
        self.model = self._client.meta.service_model
        self.defaults = {**self.fs.s3_additional_kwargs, **self.fs.req_kw}
        if self.fs.s3_additional_kwargs:
            known = {name for each in self.model.operation_names for name in self._members(each)}
            for name in self.defaults.keys() - known:
                raise unknown_name("s3_additional_kwargs: ", name, known)
        events = self._client.meta.events
        events.register("before-call.s3.DeleteObjects", _add_md5)
        events.register_last("before-endpoint-resolution.s3", _note_settings)
        events.register_last("before-call.s3", _note_request)
        events.register_last("before-sign.s3", _note_signing)

    def call(self, operation: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """One try. `s3_additional_kwargs` apply, unless an argument of that name is None."""
        reply: dict[str, Any] = sync(self.fs.loop, self._call, operation, arguments)
        return reply

    def template(self, operation: str, arguments: Mapping[str, Any]) -> Template:
        prepared = sync(self.fs.loop, self._prepare, operation, {**arguments, "Key": ANY_KEY})
        prefix = without_login(prepared.url.rpartition(ANY_KEY)[0]) + "/"
        proxies = self.config.proxies
        proxies = get_environ_proxies(prefix) if proxies is None else proxies
        return Template(
            prefix,
            {n.lower(): v for n, v in prepared.headers.items() if n != "Expect"},
            sync(self.fs.loop, _signer, prepared, prefix),
            _with_port(proxies.get(prefix.partition(":")[0]) or ""),
            time.monotonic() + _TEMPLATE_SECONDS,
        )

    def endpoint(self) -> S3Endpoint:
        found = sync(self.fs.loop, self._prepare, "ListBuckets", {}).settings
        return S3Endpoint(
            without_login(found["SDK::Endpoint"] or ""),
            found["AWS::Region"],
            bool(found["AWS::UseFIPS"]),
            bool(found["AWS::UseDualStack"]),
        )

    async def _call(self, operation: str, arguments: Mapping[str, Any]) -> Any:
        members = self._members(operation)
        chosen = {name: value for name, value in self.defaults.items() if name in members}
        chosen = {n: value for n, value in {**chosen, **arguments}.items() if value is not None}
        return await getattr(self._client, xform_name(operation))(**chosen)

    async def _prepare(self, operation: str, arguments: Mapping[str, Any]) -> SimpleNamespace:
        _prepared.set(prepared := SimpleNamespace())  # for this task alone
        with suppress(_PreparedError):
            await self._call(operation, arguments)
        return prepared

    def _members(self, operation: str) -> Mapping[str, Any]:
        shape = self.model.operation_model(operation).input_shape
        return shape.members if shape else {}


def _with_port(proxy: str) -> str:
    """With none named, libcurl would take 1080, where s3fs takes HTTP's."""
    parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
    if proxy and parts.scheme == "http" and not parts.port:
        return f"http://{parts.netloc}:80"
    return proxy


def _note_settings(builtins: Mapping[str, Any], model: Any, **_: Any) -> None:
    if prepared := _prepared.get():
        prepared.settings = builtins
        if model.name == "ListBuckets":
            raise _PreparedError


def _note_request(params: Mapping[str, Any], **_: Any) -> None:
    if prepared := _prepared.get():
        prepared.method, prepared.url = params["method"], params["url"]
        prepared.headers = dict(params["headers"])


def _note_signing(request: Any, **signing: Any) -> None:
    if prepared := _prepared.get():
        prepared.signing, prepared.scope = signing, request.context.get("signing", {})
        raise _PreparedError


async def _signer(prepared: SimpleNamespace, prefix: str) -> Sign:
    """Signs calls like a prepared one, with the credentials of this moment."""
    signing, scope = prepared.signing, prepared.scope
    if (version := signing["signature_version"]) is UNSIGNED:
        return lambda url, headers: headers
    # A directory bucket has credentials of its own.
    cache = scope.get("identity_cache")
    own = {} if cache is None else {"identity_cache": cache, "cache_key": scope["cache_key"]}
    service = scope.get("signing_name") or signing["signing_name"]
    region = scope.get("region") or signing["region_name"]
    signer = await signing["request_signer"].get_auth_instance(service, region, version, **own)
    if version != "s3v4" or signer.credentials is None:
        return partial(_sign_by_botocore, signer, prepared.method)
    return Signer(prepared.method, prefix, region, service, signer.credentials[:3])


def _sign_by_botocore(signer: Any, method: str, url: str, headers: dict[str, str]) -> Any:
    request = AWSRequest(method, url, headers)
    request.context.update(_SIGNING)
    signer.add_auth(request)
    return dict(request.headers.items())


def _add_md5(params: Mapping[str, Any], **_: Any) -> None:
    """botocore now sends a CRC instead, which older stores do not take for one."""
    if "--x-s3" not in params["url"]:  # directory buckets take no MD5
        digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
        params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


def _parse_time(value: Any) -> Any:
    try:
        return datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return parse_timestamp(value)


def s3fs_arguments(bucket: Location, settings: StorageSettings) -> dict[str, Any]:
    """The options over fsspec's config, and under both the defaults that differ from s3fs's."""
    given = dict(bucket.options)
    if login := given.pop("login", ""):
        key, _, secret = map(unquote, login.partition(":"))
        given = {"key": key, "secret": secret, **given}
    arguments = {n: v for n, v in apply_config(S3FileSystem, given).items() if n not in _UNUSED}
    for name in arguments.keys() - _OF_S3FS - _OF_SESSION:
        raise unknown_name("the S3 storage option ", name, _OF_S3FS | {"profile"})
    client = arguments["client_kwargs"] = dict(arguments.get("client_kwargs") or {})
    config = arguments["config_kwargs"] = {
        "connect_timeout": settings.connect_timeout,
        "read_timeout": settings.timeout,
        "max_pool_connections": _CONNECTIONS,
        "retries": {"total_max_attempts": 1},  # shuttle's own can be cancelled
        **(arguments.get("config_kwargs") or {}),
    }
    # s3fs fails on two endpoints. One that was given beats one in fsspec's config.
    inner = client.pop("endpoint_url", None)
    is_given = given.get("client_kwargs") and not given.get("endpoint_url")
    url = (is_given and inner) or arguments.get("endpoint_url") or inner
    arguments["endpoint_url"] = url and without_login(url)
    if (region := os.environ.get("AWS_REGION")) and not config.get("region_name"):
        client.setdefault("region_name", region)
    if not any(who(arguments)) and (keys := _keys_in_environment())["key"]:
        arguments |= keys
    # Keys that were read from a file often end in a line break.
    for holder, names in ((arguments, _VARIABLES), (client, _CLIENT_KEYS)):
        holder |= {n: holder[n].strip() for n in names if isinstance(holder.get(n), str)}
    of_session = {name: arguments.pop(name) for name in _OF_SESSION & arguments.keys()}
    session = arguments["session"] = arguments.get("session") or AioSession(**of_session)
    if (verify := client.get("verify")) is None:
        named = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        verify = named or True
    client["verify"] = system_bundle() if verify is True else verify and os.fspath(verify)
    return arguments


def _keys_in_environment() -> dict[str, str | None]:
    return {
        option: next(filter(None, map(os.environ.get, names)), None)
        for option, names in _VARIABLES.items()
    }


def who(options: Mapping[str, Any]) -> list[Any]:
    """The options that decide who asks."""
    client = options.get("client_kwargs") or {}
    return [*map(options.get, (*_WHO, "login")), *map(client.get, _CLIENT_KEYS)]


def lead_to(arguments: dict[str, Any], endpoint: S3Endpoint) -> None:
    """Have `arguments` reach `endpoint`, whatever this process would choose."""
    arguments["endpoint_url"] = endpoint.url or None
    arguments["client_kwargs"]["region_name"] = endpoint.region
    arguments["config_kwargs"] |= {
        "ignore_configured_endpoint_urls": True,
        "use_fips_endpoint": endpoint.fips,
        "use_dualstack_endpoint": endpoint.dual_stack,
    }


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
