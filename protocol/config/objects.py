"""Registration of plug-ins and tables that are passed as Python objects.

A plug-in gets the name "module:callable", and a table "memory:checksum". The name is derived from
the object's content, so changing the object changes the study. Its bytes are sent only in a plan,
from the user's process to the user's workers, and are never written to a file.
"""

import copy
import functools
import hashlib
import inspect
import pickle
import re
import sys
import sysconfig
import types
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from fedgap.protocol.config.memory_tables import MEMORY_TABLES, get_memory_table
from fedgap.protocol.config.memory_tables import is_memory_table as is_memory_table
from fedgap.protocol.errors import InputError

if TYPE_CHECKING:
    from fedgap.protocol.config.object_digest import ObjectDigest

PLUG_IN_KEYS: tuple[str, ...] = ("source", "kind", "loss", "algorithm", "codec", "schedule")
PLUG_IN_KEYS += ("train", "test", "partition", "augment")  # of [data]
OBJECT_MODULE_PREFIX = "python_object_"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_PACKAGE_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


def register_object(key: str, value: Any) -> Any:
    """Register `value` if it is a plug-in object or a table, and return its name.

    Args:
        key: The study key, with or without its section.
        value: Its value. Any other kind of value is returned unchanged.

    Raises:
        InputError: The object cannot be serialized.
    """
    if key in ("path", "data.path"):
        return register_tables(value)
    if key.rpartition(".")[2] not in PLUG_IN_KEYS or isinstance(
        value, str | int | float | list | dict | None
    ):
        return value
    label = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
    is_callable = key.endswith("loss") or (
        inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, functools.partial)
    )
    # A module is copied where it is used, and the copy is checked there.
    content, digest = _serialize_object(key, (label, value, is_callable, not key.endswith("kind")))
    # Loading the pickle replaces the methods of the user's classes by copies with frozen globals.
    attributes = [(cls, dict(vars(cls))) for cls in digest.classes]
    install_object(module_name := OBJECT_MODULE_PREFIX + digest.hexdigest[:12], content)
    for cls, originals in attributes:
        for name, original in originals.items():
            if vars(cls).get(name) is not original:
                setattr(cls, name, original)
    return f"{module_name}:{label}"


def register_tables(value: Any) -> Any:
    """Return the data.path `value` with each frame, array or dict of columns replaced by a name."""
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, list | tuple):
        return [*map(register_tables, value)]
    if isinstance(value, Mapping):
        if not any(len(getattr(item, "shape", ())) == 1 for item in value.values()):
            return {str(client): register_tables(item) for client, item in value.items()}
    elif not hasattr(value, "__array__") and not hasattr(value, "__arrow_c_stream__"):
        return value
    from fedgap.protocol.tables.formats import serialize_parquet

    content = serialize_parquet(value)
    install_object(name := f"memory:{hashlib.sha256(content).hexdigest()[:16]}", content)
    return name


def get_object_bytes(name: str) -> bytes:
    """Return the Parquet bytes of the table `name`, or the pickle of the plug-in module `name`."""
    return get_memory_table(name) if is_memory_table(name) else bytes(sys.modules[name].__pickle__)


def install_object(name: str, content: bytes) -> None:
    """Make the table `name` readable, or the plug-in module `name` importable, in this process.

    `content` is the result of `get_object_bytes`.
    """
    if is_memory_table(name):
        MEMORY_TABLES[name] = content
    elif name not in sys.modules:
        label, value, is_callable, is_copied = pickle.loads(content)
        module = sys.modules[name] = types.ModuleType(name)
        vars(module)[label] = (
            value if is_callable else lambda: copy.deepcopy(value) if is_copied else value
        )
        vars(module)["__pickle__"] = content


def is_installed(path: str) -> bool:
    """Return whether `path` is in the standard library or a package installed in any environment."""
    is_standard = path.startswith(_STANDARD_LIBRARY)
    return is_standard or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(PurePath(path).parts)


def _serialize_object(key: str, content: tuple[str, Any, bool, bool]) -> tuple[bytes, ObjectDigest]:
    """Pickle the user's own code by value, since another process may not find its module."""
    import cloudpickle

    from fedgap.protocol.config.object_digest import ObjectDigest

    value = content[1]
    defining_module = inspect.getmodule(
        value.func if isinstance(value, functools.partial) else value
    )
    file = getattr(defining_module, "__file__", None)
    by_value = (
        defining_module
        and file
        and not is_installed(file)
        and not defining_module.__name__.startswith("fedgap.")
    )
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(defining_module)
        digest = ObjectDigest(content)
        return bytes(cloudpickle.dumps(content)), digest
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"{key}: this object cannot be sent to other processes: {error}."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(defining_module)
