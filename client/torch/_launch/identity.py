"""A rank's key and certificate for one job. The key never leaves its host, and no file with a name holds it."""

import datetime
import secrets
import tempfile

from lossd.protos.errors import InvalidArgument

SERVER_NAME = "lossd-shard"

_CLOCK_SKEW, _LIFETIME = datetime.timedelta(days=1), datetime.timedelta(days=3650)


class UnnamedFile:
    """It has a `path` in this process and in those that inherit its `descriptor`, and ends with the last of them."""

    def __init__(self, contents: bytes) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file.write(contents)
        self.descriptor = self._file.fileno()
        self.path = f"/dev/fd/{self.descriptor}"

    def close(self) -> None:
        self._file.close()


def new_identity() -> tuple[bytes, bytes]:
    """A key, and a certificate that it has signed itself, in PEM. They serve a server and a client alike."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise InvalidArgument(
            "shards on several hosts need certificates: run pip install '.[torch]' in lossd's checkout."
        ) from None

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"lossd {secrets.token_hex(8)}")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)
