"""Exceptions that are reported as one message with no traceback, and their exit statuses."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_MEMORY_MESSAGE = (
    "There is not enough memory, or `ulimit -v` caps it. Free some, raise the cap, or use fewer "
    "--workers or a smaller replicates.block."
)
_OPEN_FILES_MESSAGE = (
    "Too many files are open. Raise the limit, as with `ulimit -n 4096`, or use fewer --workers."
)
_THREADS_MESSAGE = (
    "The system refused another thread or process. Raise its limit on memory (`ulimit -v`) or on "
    "processes (`ulimit -u`), or use fewer --workers."
)
_MESSAGE_BY_ERRNO = {
    errno.ENOMEM: _MEMORY_MESSAGE,
    errno.EMFILE: _OPEN_FILES_MESSAGE,
    errno.ENFILE: _OPEN_FILES_MESSAGE,
}
# Libraries report resource exhaustion with generic exception classes, so only the text identifies
# it.
_MESSAGE_BY_PHRASE = {
    "failed to map segment": _MEMORY_MESSAGE,
    "cannot map zero-fill pages": _MEMORY_MESSAGE,
    "allocate memory": _MEMORY_MESSAGE,
    "out of memory": _MEMORY_MESSAGE,
    "bad_alloc": _MEMORY_MESSAGE,
    "error return without exception set": _MEMORY_MESSAGE,  # CPython cannot allocate a frame
    "returned null without setting an exception": _MEMORY_MESSAGE,
    "too many open files": _OPEN_FILES_MESSAGE,
    "can't start new thread": _THREADS_MESSAGE,
    "resource temporarily unavailable": _THREADS_MESSAGE,
}
_PATH_ERRNO_NAMES = "EACCES EPERM EROFS ENAMETOOLONG ENOTDIR EISDIR ELOOP EEXIST EILSEQ"
_DISK_ERRNO_NAMES = "ENOSPC EDQUOT EFBIG EIO ESTALE"


class FedgapError(Exception):
    """Base class of errors whose message is complete without a traceback.

    Attributes:
        status: The exit status of the command line.
    """

    status = 1


class InputError(FedgapError, ValueError):
    """A study, file or argument is invalid. The message names the key, file or row."""

    status = 2


class MissingInputError(InputError):
    """A study file or a data file does not exist on this machine."""


class BudgetError(InputError):
    """A message exceeds its bit budget, or a budget is too small for its codec."""


class DamageError(FedgapError):
    """A run directory or a message is corrupt. The error message identifies it."""


class CellError(FedgapError):
    """One cell failed. The reason is recorded, and the other cells continue."""


class DivergedError(CellError):
    """Training diverged. The message names the client, the round and the likely setting."""


class StoppedError(FedgapError):
    """The run stopped early, and the same command resumes it."""


def detect_resource_error(error: BaseException) -> StoppedError | None:
    """Return a `StoppedError` if `error` or a cause is exhaustion of memory, files or threads."""
    for cause in _iterate_causes(error):
        if isinstance(cause, MemoryError):
            return StoppedError(_MEMORY_MESSAGE)
        if isinstance(cause, OSError) and cause.errno in _MESSAGE_BY_ERRNO:
            return StoppedError(_MESSAGE_BY_ERRNO[cause.errno])
        if isinstance(cause, ImportError | OSError | RuntimeError | SystemError):
            text = str(cause).lower()
            for phrase, message in _MESSAGE_BY_PHRASE.items():
                if phrase in text:
                    return StoppedError(message)
    return None


def to_user_error(error: BaseException) -> FedgapError | None:
    """Convert `error` to a `FedgapError`, or return None for a bug, which needs its traceback."""
    if resource_error := detect_resource_error(error):
        return resource_error
    if isinstance(error, FedgapError):
        return error
    if isinstance(error, OSError) and (code := errno.errorcode.get(error.errno or 0)):
        text = f"{error.filename or 'A file cannot be used'}: {error.strerror}."
        if code in _PATH_ERRNO_NAMES.split():
            return InputError(text)
        if code in _DISK_ERRNO_NAMES.split():
            return FedgapError(text)
    if isinstance(error, UnicodeEncodeError) and error.reason == "surrogates not allowed":
        return InputError(f"{error.object[:300]!r} is not UTF-8 text. Rename or retype it.")
    return None


@contextmanager
def wrap_parse_errors(subject: object) -> Iterator[None]:
    """Convert any exception from parsing stored data to a `DamageError`.

    Exceptions that `to_user_error` recognizes, such as a full disk, propagate unchanged.

    Args:
        subject: The file or message being parsed, for the error message.
    """
    try:
        yield
    except Exception as error:
        if to_user_error(error):
            raise
        raise DamageError(
            f"{subject} is damaged: {str(error).strip().rstrip('.')[:300]}."
        ) from error


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its chain of causes, up to a `StoppedError`, which has its own reason."""
    for _ in range(20):
        if error is None or isinstance(error, StoppedError):
            return
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def escape_control_characters(text: str) -> str:
    """Return `text` with escapes for non-printable characters, which could control a terminal."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1]
        for character in text
    )
