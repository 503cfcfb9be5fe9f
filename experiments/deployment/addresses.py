"""Parses HOST:PORT addresses from the command line, and listens on them."""

import re
import socket

from fedgap.protocol.errors import InputError


def parse_address(address: str, option: str) -> tuple[str, int]:
    """Return the host and the port of `address`. An IPv6 host must be in brackets.

    Raises:
        InputError: `address` is malformed. The message names the command-line `option`.
    """
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\da-fA-F:.]+)\]):(\d{1,5})", address, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise InputError(f"{option} {address}: write HOST:PORT, as in 127.0.0.1:9470.")
    return match[1] or match[2], int(match[3])


def create_listener(address: str) -> socket.socket:
    """Return a socket that listens on `address`, so that callers can queue while SuperLink starts.

    Raises:
        InputError: `address` is malformed or cannot be bound.
    """
    host, port = parse_address(address, "--listen")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise InputError(f"--listen {address}: {reason}.") from error
