"""Validation of the paths that users give to commands and functions."""

import os
import re

from fedgap.protocol.errors import InputError

# One slash is enough, because `Path` collapses "s3://" to "s3:/". A Windows drive has one letter.
_URI_PREFIX = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]+")


def check_local_path(path: str | os.PathLike[str] | None) -> None:
    """Raise `InputError` if `path` is a URI, such as "s3://bucket/run". None passes.

    Call it before `path` is made absolute, which hides the scheme.
    """
    text = "" if path is None else os.fspath(path)
    if prefix := _URI_PREFIX.match(text):
        scheme, location = prefix[1], text[prefix.end() :]
        uri = f"file:///{location}" if scheme == "file" else f"{scheme}://{location}"
        raise InputError(
            f"{uri} is a URI, and fedgap reads and writes only local paths. Give a path on a local "
            "or mounted file system, and copy the files to or from remote storage separately."
        )


def format_literal_path(path: str | os.PathLike[str]) -> str:
    """Return `path` as text for pyarrow, which parses "run-11:44/x" as a URI and expands "~/x".

    A relative path gets the prefix "./", which `Path` would drop.
    """
    return os.path.join(os.curdir, path)  # noqa: PTH118
