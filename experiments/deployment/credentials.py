"""A link's credentials: its TLS key, a secret for the server and a secret for the nodes."""

import datetime
import json
import os
import secrets
import shutil
import ssl
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedgap.protocol.errors import InputError
from fedgap.protocol.paths import check_local_path

Role = Literal["server", "node"]
ROLES: tuple[Role, Role] = ("server", "node")

LINK_KEY_FILENAME = "link.pem"


class RoleCredentials(NamedTuple):
    """The only certificate that a role trusts, and the secret with which it authenticates."""

    certificate: str
    secret: str

    @classmethod
    def from_directory(cls, directory: Path, role: Role) -> Self:
        """Read the credentials of `role` from `directory`.

        Raises:
            FileNotFoundError: The file does not exist yet.
            InputError: The file is malformed, or other users could have read or written it.
        """
        check_local_path(directory)
        path = directory / f"{role}.json"
        check_file_permissions(path)
        try:
            credentials = cls(**json.loads(path.read_text("utf-8")))
            credentials.create_ssl_context()
        except (ValueError, TypeError, ssl.SSLError) as error:
            raise InputError(f"{path} is not a credentials file from `fedgap link`.") from error
        return credentials

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a client context that pins the link's certificate, and accepts any host name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.load_verify_locations(cadata=self.certificate)
        return context


def check_file_permissions(path: Path) -> None:
    """Check that only the current user can access `path`.

    Raises:
        FileNotFoundError: The file does not exist yet.
        InputError: The file is inaccessible, has another owner, or has group or other permissions.
    """
    try:
        status = path.stat()
    except (PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    # Windows has no POSIX owners or modes. There, a user's home directory is private by default.
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise InputError(f"{path} must be owned by you and inaccessible to others: chmod 600 it.")


def ensure_credentials(directory: Path) -> None:
    """Create `directory` atomically with new credentials, unless it already has some.

    Raises:
        InputError: The directory cannot be created.
    """
    check_local_path(directory)
    if os.access(directory / LINK_KEY_FILENAME, os.F_OK):
        return
    key, certificate = _generate_key_and_certificate()
    files = {LINK_KEY_FILENAME: key + certificate} | {
        f"{role}.json": json.dumps(RoleCredentials(certificate, secrets.token_hex())._asdict())
        for role in ROLES
    }
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        draft_directory = Path(tempfile.mkdtemp(dir=directory.parent))
        try:
            for name, text in files.items():
                (draft_directory / name).touch(0o600)
                (draft_directory / name).write_text(text, "utf-8")
            draft_directory.rename(directory)
        finally:
            shutil.rmtree(draft_directory, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot create credentials in {directory}: {error.strerror}.") from error


def _generate_key_and_certificate() -> tuple[str, str]:
    """Return a new private key and its self-signed certificate, both as PEM."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fedgap link")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + 3650 * day
    ).sign(key, hashes.SHA256())
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return key_pem.decode(), certificate.public_bytes(pem).decode()
