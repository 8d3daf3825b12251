"""Where a bucket is and who asks: from options, the environment, and then botocore's search."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from shuttle.errors import UsageError
from shuttle.settings.section import unknown_name
from shuttle.storage.errors import AccessError
from shuttle.storage.location import Location
from shuttle.storage.s3.signing import Keys

# The names are those of s3fs, so that one set of `storage_options` serves pandas and Dask too.
_OPTIONS = {
    *("key", "secret", "token", "anon", "profile", "endpoint_url", "requester_pays"),
    *("client_kwargs", "config_kwargs", "s3_additional_kwargs"),
}
_CACHE_OPTIONS = {
    *("default_block_size", "default_cache_type", "default_fill_cache"),
    *("listings_expiry_time", "skip_instance_cache", "use_listings_cache"),
    *("cache_regions", "fixed_upload_size", "max_concurrency"),
}
_OBJECT_HEADERS = {
    "ACL": "x-amz-acl",
    "ContentType": "content-type",
    "SSEKMSKeyId": "x-amz-server-side-encryption-aws-kms-key-id",
    "ServerSideEncryption": "x-amz-server-side-encryption",
    "StorageClass": "x-amz-storage-class",
}


@dataclass(frozen=True)
class Access:
    keys: Callable[[], Keys | None] = field(repr=False)  # asked each time, as roles expire
    endpoint: str | None = field(repr=False)  # None for Amazon's own
    region: str
    verify: bool | str
    addressing: str | None  # "path" or "virtual"
    requester_pays: bool
    object_headers: Mapping[str, str]  # for each new object


def find_access(bucket: Location) -> Access:
    options = bucket.options
    for name in options.keys() - _OPTIONS - _CACHE_OPTIONS - {"login"}:
        raise unknown_name("the S3 storage option ", name, _OPTIONS)
    client, anonymous = options.get("client_kwargs") or {}, options.get("anon")
    keys = _given_keys(bucket, client)
    endpoint = (
        options.get("endpoint_url")
        or client.get("endpoint_url")
        or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "FSSPEC_S3_ENDPOINT_URL")
    )
    region = client.get("region_name") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    authorities = _variable("AWS_CA_BUNDLE")
    addressing = (options.get("config_kwargs") or {}).get("s3", {}).get("addressing_style")
    current_keys: Callable[[], Keys | None] = lambda: None if anonymous else keys  # noqa: E731

    # botocore takes longer to load than a small copy takes to finish.
    if not (keys or anonymous) or options.get("profile") or _has_config():
        with _botocore_errors(bucket):
            from botocore.configprovider import ConfiguredEndpointProvider
            from botocore.session import Session

            session = Session(profile=options.get("profile"))
            profile = session.get_scoped_config()
            configured = ConfiguredEndpointProvider(session.full_config, profile, "s3")
            endpoint = endpoint or configured.provide()
            region = region or profile.get("region")
            authorities = authorities or profile.get("ca_bundle")
            addressing = addressing or (profile.get("s3") or {}).get("addressing_style")
            if not (keys or anonymous):
                current_keys = _found_keys(session.get_credentials(), bucket)

    verify = client.get("verify")
    return Access(
        current_keys,
        endpoint,
        region or "us-east-1",
        (authorities or True) if verify is None else verify,
        addressing,
        bool(options.get("requester_pays")),
        _object_headers(options.get("s3_additional_kwargs") or {}),
    )


def _given_keys(bucket: Location, client: Mapping[str, Any]) -> Keys | None:
    key, _, secret = bucket.options.get("login", "").partition(":")
    offers = [
        [bucket.options.get(name) for name in ("key", "secret", "token")],
        [client.get(f"aws_{n}") for n in ("access_key_id", "secret_access_key", "session_token")],
        [unquote(key), unquote(secret), None],
    ]
    if not bucket.options.get("profile"):
        key_variable = _variable("AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY")
        secret_variable = _variable("AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY")
        offers.append([key_variable, secret_variable, _variable("AWS_SESSION_TOKEN")])
    for offered_key, offered_secret, token in offers:
        if offered_key and offered_secret:
            # A stray newline would make `http.client` quote the whole header in its error.
            return Keys(offered_key.strip(), offered_secret.strip(), token and token.strip())
        if offered_key or offered_secret:
            raise UsageError(f"{bucket} needs both an access key and its secret, but has only one")
    return None


def _found_keys(credentials: Any, bucket: Location) -> Callable[[], Keys]:
    if credentials is None:
        raise AccessError(
            f"no credentials for {bucket}: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE, or give the storage option anon for a public bucket"
        )

    def current() -> Keys:
        with _botocore_errors(bucket):
            frozen = credentials.get_frozen_credentials()
        return Keys(frozen.access_key, frozen.secret_key, frozen.token)

    return current


def _object_headers(arguments: Mapping[str, str]) -> dict[str, str]:
    for name in arguments.keys() - _OBJECT_HEADERS.keys():
        raise unknown_name("s3_additional_kwargs: ", name, _OBJECT_HEADERS)
    return {_OBJECT_HEADERS[name]: value for name, value in arguments.items()}


def _has_config() -> bool:
    return os.path.isfile(os.path.expanduser(_variable("AWS_CONFIG_FILE") or "~/.aws/config"))


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


@contextmanager
def _botocore_errors(bucket: Location) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise AccessError(f"cannot get credentials for {bucket}: {error}") from None
