"""Signature Version 4 for requests whose body is not hashed.

botocore's signer and the CRT's take a sixth or more of the CPU that a small file costs.
"""

import hashlib
import hmac
import time
from urllib.parse import urlsplit

_ALGORITHM, _PAYLOAD = "AWS4-HMAC-SHA256", "UNSIGNED-PAYLOAD"
_UNSIGNED = {"user-agent", "x-amzn-trace-id"}  # which a proxy may change
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class Signer:
    """Signs one kind of request to the URLs that begin with `prefix`."""

    def __init__(
        self, method: str, prefix: str, region: str, service: str, keys: tuple[str, str, str | None]
    ) -> None:
        """`keys` are the access key, its secret and any session token."""
        url = urlsplit(prefix)
        self._method, self._region, self._service = method, region, service
        self._path_start = len(prefix) - len(url.path)
        self._access_key, self._secret, token = keys
        host = url.netloc.removesuffix(_USUAL_PORTS.get(url.scheme, ""))
        self._fixed = {"host": host, "x-amz-content-sha256": _PAYLOAD}
        if token:
            self._fixed["x-amz-security-token"] = token
        self._day_key = "", b""

    def __call__(self, url: str, headers: dict[str, str]) -> dict[str, str]:
        """The headers to send. Their names are in lower case, and `url` is quoted."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        signed = {**headers, **self._fixed, "x-amz-date": now}
        path, _, query = url[self._path_start :].partition("?")
        pairs = sorted(pair.partition("=")[::2] for pair in query.split("&") if pair)
        names = sorted(signed.keys() - _UNSIGNED)
        listed = ";".join(names)
        lines = [self._method, path, "&".join(map("=".join, pairs))]
        lines += [f"{name}:{_trimmed(signed[name])}" for name in names]
        request = "\n".join([*lines, "", listed, _PAYLOAD])
        scope = f"{now[:8]}/{self._region}/{self._service}/aws4_request"
        text = f"{_ALGORITHM}\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
        signature = hmac.new(self._key(scope), text.encode(), "sha256").hexdigest()
        signed["authorization"] = (
            f"{_ALGORITHM} Credential={self._access_key}/{scope}, "
            f"SignedHeaders={listed}, Signature={signature}"
        )
        return signed

    def _key(self, scope: str) -> bytes:
        known, key = self._day_key
        if known != scope:
            key = f"AWS4{self._secret}".encode()
            for part in scope.split("/"):
                key = hmac.digest(key, part.encode(), "sha256")
            self._day_key = scope, key
        return key


def _trimmed(value: str) -> str:
    """With each run of blanks as one. `split` alone would also take Unicode's for blanks."""
    return (
        " ".join(value.split()) if value.isascii() else b" ".join(value.encode().split()).decode()
    )
