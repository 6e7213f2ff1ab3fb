"""An operator's own authority."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import rsa


def issue(folder, host="localhost", days=30):
    """Write a new authority and a certificate from it. Return (authority, certificate, key)."""
    folder.mkdir(exist_ok=True)
    signer, key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
    now = datetime.now(UTC)

    def write(file, subject, subject_key, extension, days):
        certificate = x509.CertificateBuilder(
            x509.Name.from_rfc4514_string("CN=Hospital"),
            x509.Name.from_rfc4514_string(f"CN={subject}"),
            subject_key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=100),
            now + timedelta(days=days),
        )
        signed = certificate.add_extension(extension, False).sign(signer, hashes.SHA256())
        (folder / file).write_bytes(signed.public_bytes(pem.Encoding.PEM))

    write("ca.pem", "Hospital", signer, x509.BasicConstraints(True, None), 365)
    write("cert.pem", host, key, x509.SubjectAlternativeName([x509.DNSName(host)]), days)
    form = pem.Encoding.PEM, pem.PrivateFormat.TraditionalOpenSSL, pem.NoEncryption()
    (folder / "key.pem").write_bytes(key.private_bytes(*form))
    return folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
