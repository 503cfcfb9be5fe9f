"""A digest of a Python object that is the same in every process, and before and after its use.

A pickle's bytes are not: they hold memory addresses, the order of sets, which equal strings are one
object, random class identifiers, and the submodules that happen to be imported.
"""

import dis
import hashlib
import io
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from fedgap.protocol.errors import InputError

# Caches and source positions, which do not change what a class does.
_IGNORED_CLASS_ATTRIBUTES = frozenset(
    {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
    | {"__annotations__", "__annotate__", "__annotate_func__", "__annotations_cache__"}
)


class ObjectDigest:
    """The digest of `value`, with the code that cloudpickle would send by value.

    Attributes:
        hexdigest: SHA-256, in hexadecimal.
        classes: The classes that are sent by value.

    Raises:
        InputError: `value` holds a tensor with a hook, which no pickle carries.
    """

    def __init__(self, value: Any) -> None:
        pickler = _DigestPickler(buffer := io.BytesIO())
        pickler.dump(value)
        self.hexdigest, self.classes = (
            hashlib.sha256(buffer.getbuffer()).hexdigest(),
            pickler.classes,
        )


class _DigestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes a canonical description, which cannot be loaded."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def persistent_id(self, value: Any) -> int | None:
        """Replace a value by an integer, which pickle does not memoize by identity."""
        if type(value) in (str, bytes):
            return _hash_bytes(pickle.dumps(value))
        if type(value) in (set, frozenset):
            return _hash_bytes(
                repr(sorted(ObjectDigest(item).hexdigest for item in value)).encode()
            )
        if isinstance(value, types.CodeType):
            description = value.co_code, value.co_names, value.co_varnames, value.co_consts
            return int(ObjectDigest(description).hexdigest, 16)
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value._backward_hooks:
            raise InputError(
                "it holds a tensor with a hook, which cannot be sent to other processes. Register "
                "the hook in the function or class that builds the module."
            )
        if torch and isinstance(value, torch.TypedStorage):
            content = torch.empty(0, dtype=torch.uint8).set_(value._untyped_storage.cpu())
            return _hash_bytes(str(value.dtype).encode() + content.numpy().tobytes())
        return None

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if reduction is NotImplemented or getattr(value, "__module__", "") == "builtins":
            return reduction
        if isinstance(value, types.FunctionType):
            parts = _describe_function(value)
        else:
            self.classes.append(value)
            attributes = sorted(vars(value).keys() - _IGNORED_CLASS_ATTRIBUTES)
            parts = [value.__name__, *value.__bases__]
            parts += [part for name in attributes for part in (name, vars(value)[name])]
        return list, (), None, iter(parts)  # the list is memoized first, so cycles end


def _describe_function(function: types.FunctionType) -> list[Any]:
    names = sorted(set(_iterate_global_names(function.__code__)) & function.__globals__.keys())
    return [
        function.__code__,
        [*(function.__defaults__ or ())],
        function.__kwdefaults__,
        vars(function),
        [*(function.__closure__ or ())],
        {name: function.__globals__[name] for name in names},
    ]


def _iterate_global_names(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _iterate_global_names(instruction.argval)


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest())
