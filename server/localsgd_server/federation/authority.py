"""The certificates that a coordinator serves: the run's own, and one that the operator brings."""

import logging
import secrets
from datetime import UTC, datetime
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from localsgd_common.errors import AccessError

CERTIFICATE_NAME = "coordinator.localsgd.invalid"
"""Invites ask for this name whatever they dial. The pinned authority is what identifies a run."""

# RFC 5280's date for "no expiry". Neither a long run nor a site's wrong clock can end the trust,
# and renewal would protect nothing, as the key that renews would lie beside the key that serves.
_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

KeyAndChain = tuple[bytes, bytes]

logger = logging.getLogger(__name__)


def new_identity() -> bytes:
    """Return a key, its certificate and a new authority's certificate, as PEM.

    The authority's key signs once and is dropped, so it can never vouch for anyone else.
    """
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string(f"CN=localsgd run {secrets.token_hex(8)}")
    template = x509.CertificateBuilder().issuer_name(issuer)
    template = template.not_valid_before(_ALWAYS[0]).not_valid_after(_ALWAYS[1])
    key_id = x509.SubjectKeyIdentifier.from_public_key(authority_key.public_key())
    signs_certificates = x509.KeyUsage(
        key_cert_sign=True, crl_sign=False, digital_signature=False, content_commitment=False,
        key_encipherment=False, data_encipherment=False, key_agreement=False,
        encipher_only=False, decipher_only=False,
    )  # fmt: skip
    authority = (
        template.subject_name(issuer)
        .public_key(authority_key.public_key())
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
        .add_extension(key_id, critical=False)
    )
    coordinator = (
        template.subject_name(x509.Name.from_rfc4514_string(f"CN={CERTIFICATE_NAME}"))
        .public_key(key.public_key())
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(CERTIFICATE_NAME)]), False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .add_extension(x509.AuthorityKeyIdentifier(key_id.digest, None, None), False)
    )
    chain = [
        draft.serial_number(x509.random_serial_number()).sign(authority_key, hashes.SHA256())
        for draft in (coordinator, authority)
    ]
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(Encoding.PEM, *plain) + as_pem(chain)


def as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


def read_certificates(path: Path) -> list[x509.Certificate]:
    """Return the certificates in a PEM file, and not a key that it may hold too."""
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except OSError as error:
        raise AccessError(f"cannot read the certificate {path}: {error.strerror}") from None
    except ValueError:
        raise AccessError(f"{path} is damaged or holds no PEM certificate") from None


def read_key_and_chain(key_file: Path, chain_file: Path) -> KeyAndChain:
    """Check what gRPC would only report as a port that cannot be bound."""
    chain = read_certificates(chain_file)
    try:
        pem = key_file.read_bytes()
        key = serialization.load_pem_private_key(pem, None)
    except OSError as error:
        raise AccessError(f"cannot read the key {key_file}: {error.strerror}") from None
    except TypeError:
        raise AccessError(f"the key {key_file} has a password; give one without") from None
    except (ValueError, UnsupportedAlgorithm):
        raise AccessError(f"{key_file} is damaged or holds no PEM private key") from None
    if key.public_key() != chain[0].public_key():
        raise AccessError(f"{key_file} is not the key of the first certificate in {chain_file}")
    if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
        raise AccessError(f"the certificate {chain_file} expired on {end:%Y-%m-%d}")
    return pem, as_pem(chain)


class BroughtCertificate:
    """Serves the operator's certificate, and its renewals as they appear in the same files.

    The run's own stays available to whoever asks for it by name, so every invite keeps working.
    """

    def __init__(self, key_file: Path, chain_file: Path, own: KeyAndChain) -> None:
        self._files = key_file, chain_file
        self._own = own
        self._seen = self._contents()
        self._first = self._configuration()

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(self._first, self._renewal)  # type: ignore[arg-type]

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        pairs = [read_key_and_chain(*self._files), self._own]
        return grpc.ssl_server_certificate_configuration(pairs)

    def _contents(self) -> list[bytes] | None:
        """No time stamp shows every renewal on every system, and the files are small."""
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return None

    def _renewal(self) -> grpc.ServerCertificateConfiguration | None:
        """Called by gRPC before each handshake. None keeps the present certificate."""
        before, self._seen = self._seen, self._contents()
        if before == self._seen:
            return None
        try:
            return self._configuration()
        except AccessError as error:  # Perhaps only one of the two files is renewed so far.
            logger.warning("Keeping the previous certificate: %s", error)
            return None
