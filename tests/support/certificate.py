"""A throwaway self-signed certificate for 127.0.0.1 and localhost, which is its own root."""

import datetime
import ipaddress
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.ports import HOST


class Certificate(NamedTuple):
    pem: bytes
    key_pem: bytes

    def write(self, directory):
        """Return the paths of the certificate and of its key."""
        paths = directory / "cert.pem", directory / "key.pem"
        for path, content in zip(paths, self, strict=True):
            path.touch(mode=0o600)
            path.write_bytes(content)
        return paths


def make_certificate(name=None):
    """With a `name`, it is valid for that name alone."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name or "localhost")])
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address(HOST))]
    hosts = [x509.DNSName(name)] if name else hosts
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + day)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificate(certificate.public_bytes(pem), key_pem)
