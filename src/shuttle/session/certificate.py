"""TLS for a cluster that lives as long as one job."""

import datetime
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security


def throwaway_security() -> Security:
    """Like `Security.temporary()`, whose RSA key takes up to a second to make. This takes none."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "shuttle")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),  # the clock may be set back
        not_valid_after=now + datetime.timedelta(days=365),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    public = certificate.public_bytes(pem).decode()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    fields = {"tls_ca_file": public}
    for role in ("client", "scheduler", "worker"):
        fields |= {f"tls_{role}_cert": public, f"tls_{role}_key": secret.decode()}
    return Security(
        require_encryption=True,
        tls_ciphers=None,
        tls_min_version=ssl.TLSVersion.TLSv1_3,
        tls_max_version=None,
        **fields,
    )
