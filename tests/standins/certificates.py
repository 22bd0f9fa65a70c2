"""A throwaway certificate authority for the stand-ins."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

PEM = serialization.Encoding.PEM
# Names under .test never resolve. Clients reach them through the stand-in's own proxy.
HOSTS = ["localhost", "*.snowflake.test", "*.s3.test", "*.blob.azure.test", "gcs.test"]
# The proxy ends tunnels to these in itself too.
HOSTS += ["bucket.s3.amazonaws.com", "bucket.s3.eu-west-1.amazonaws.com"]


def new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


class Authority:
    def __init__(self, folder: Path) -> None:
        own_key, server_key = new_key(), new_key()
        own_name = x509.Name.from_rfc4514_string("CN=piste test authority")

        def issue(name: x509.Name, key: rsa.RSAPrivateKey, extension: x509.ExtensionType) -> bytes:
            now = datetime.now(UTC)
            builder = x509.CertificateBuilder(
                own_name, name, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(90)
            )
            return builder.add_extension(extension, critical=False).sign(own_key, hashes.SHA256()).public_bytes(PEM)

        names = x509.SubjectAlternativeName(
            [*map(x509.DNSName, HOSTS), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        )
        self.file, self.server_file = folder / "authority.pem", folder / "server.pem"
        self.file.write_bytes(issue(own_name, own_key, x509.BasicConstraints(ca=True, path_length=0)))
        private = server_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        self.server_file.write_bytes(issue(x509.Name.from_rfc4514_string("CN=localhost"), server_key, names) + private)

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.server_file)
        return context
