"""The secret of a run directory, from which the server derives the noise of differential privacy.

The manifest stores its SHA-256, which identifies the secret and does not reveal it.
"""

import hashlib
import secrets
from pathlib import Path

from fedgap.protocol.errors import DamageError
from fedgap.protocol.log.manifest import Manifest, write_file_atomically

SECRET_FILE = "noise-secret.key"
_SECRET_BYTES = 32


def create_noise_secret(run_directory: Path, manifest: Manifest) -> Manifest:
    """Write a secret if a cell needs one and `manifest` has none. Return the updated manifest."""
    needs_secret = any(cell.study.privacy.needs_secret for cell in manifest.cells)
    if manifest.noise_secret_sha256 or not needs_secret:
        return manifest
    secret = secrets.token_bytes(_SECRET_BYTES)
    write_file_atomically(run_directory / SECRET_FILE, secret)
    return manifest.model_copy(update={"noise_secret_sha256": hashlib.sha256(secret).hexdigest()})


def read_noise_secret(run_directory: Path, manifest: Manifest) -> bytes | None:
    """Return the secret that `manifest` identifies, or None if the run has no secret noise.

    Raises:
        DamageError: The file is missing or unreadable, or it does not hold that secret.
    """
    if not manifest.noise_secret_sha256:
        return None
    path = run_directory / SECRET_FILE
    try:
        secret = path.read_bytes()
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    else:
        if hashlib.sha256(secret).hexdigest() == manifest.noise_secret_sha256:
            return secret
        cause = "is damaged or belongs to another run"
    raise DamageError(
        f"{path} {cause}. Resuming and replaying need this secret of the privacy noise. Restore "
        "the file, or run the study again with another --out. `fedgap analyze` works without it."
    )
