"""The signer, beside the CRT's."""

import time
from datetime import UTC, datetime

import pytest
from awscrt import auth
from awscrt.http import HttpHeaders, HttpRequest

from shuttle.storage.s3.signing import Signer


def by_the_crt(host, target, headers, keys, when):
    config = auth.AwsSigningConfig(
        credentials_provider=auth.AwsCredentialsProvider.new_static(*keys),
        region="eu-west-1",
        service="s3",
        date=datetime.fromtimestamp(when, UTC),
        use_double_uri_encode=False,
        should_normalize_uri_path=False,
        signed_body_value=auth.AwsSignedBodyValue.UNSIGNED_PAYLOAD,
        signed_body_header_type=auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
    )
    request = HttpRequest("PUT", target, HttpHeaders([("host", host), *headers.items()]))
    return {n.lower(): v for n, v in auth.aws_sign_request(request, config).result().headers}


@pytest.mark.parametrize("token", [None, "a/b+c="])
@pytest.mark.parametrize("origin", ["https://b.s3.example", "http://[::1]:9000"])
def test_it_signs_as_the_crt_does_on_one_day_and_the_next(origin, token, monkeypatch):
    keys, moment = ("key", "se/cret+", token), time.gmtime
    signer = Signer("PUT", f"{origin}/b/", "eu-west-1", "s3", keys)
    headers = {"x-amz-meta-a-b": " two  words\u00a0é ", "x-amz-meta-a": "", "range": "bytes=0-1"}
    headers["user-agent"] = "any"
    targets = ["/b/k", "/b/a//../%C3%A9%20~%3F", "/b/k?uploadId=a%2Fb.c~&partNumber=10"]
    for day, target in enumerate(targets):
        when = 1_700_000_000 + 86_400 * day
        monkeypatch.setattr(time, "gmtime", lambda when=when: moment(when))
        expected = by_the_crt(origin.partition("//")[2], target, headers, keys, when)
        signed = signer(origin + target, headers)
        assert {name: value.strip() for name, value in signed.items()} == expected
