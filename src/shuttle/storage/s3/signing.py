"""AWS Signature Version 4, for S3."""

import functools
import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Keys:
    key: str = field(repr=False)
    secret: str = field(repr=False)
    token: str | None = field(default=None, repr=False)


def sign(
    keys: Keys, region: str, moment: str, method: str, target: str, headers: Mapping[str, str]
) -> dict[str, str]:
    """`headers`, which have lower-case names, with those that sign a request made at `moment`.

    `target` is already canonical: quoted, with its query sorted. The body is vouched for by its
    Content-MD5 header, which is signed, so it need not be hashed a second time.
    """
    signed = {**headers, "x-amz-date": moment, "x-amz-content-sha256": "UNSIGNED-PAYLOAD"}
    if keys.token:
        signed["x-amz-security-token"] = keys.token
    names = sorted(signed)
    path, _, query = target.partition("?")
    lines = "".join(f"{name}:{' '.join(signed[name].split())}\n" for name in names)
    request = "\n".join((method, path, query, lines, ";".join(names), "UNSIGNED-PAYLOAD"))
    scope = f"{moment[:8]}/{region}/s3/aws4_request"
    claim = f"AWS4-HMAC-SHA256\n{moment}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    digest = hmac.new(_signing_key(keys.secret, scope), claim.encode(), "sha256").digest()
    signed["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.key}/{scope}, "
        f"SignedHeaders={';'.join(names)}, Signature={digest.hex()}"
    )
    return signed


@functools.lru_cache(maxsize=16)
def _signing_key(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for step in scope.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    return key
