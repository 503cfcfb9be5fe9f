"""Validation of configuration tables, and loading of built-in or "module:callable" components."""

import difflib
import importlib
import inspect
import reprlib
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from fedgap.protocol.errors import InputError

MAX_INTEGER = 10**15  # for any count; products of a few such numbers still fit a float


class Options(BaseModel):
    """Base class of study tables and built-in components. Its fields are the table's keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, serialize_by_alias=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_boolean_as_number(cls, raw_value: Any, validate: Callable[[Any], Any]) -> Any:
        """Reject values such as `clients = true`, which Python would coerce to 1."""
        if _is_coerced_boolean(raw_value, value := validate(raw_value)):
            raise ValueError("should be a number, not true or false.")
        return value


def _is_coerced_boolean(raw_value: Any, value: Any) -> bool:
    if raw_value is value:
        return False
    if isinstance(raw_value, list | tuple) and isinstance(value, list | tuple):
        has_only_scalars = set(map(type, raw_value)) <= {int, float, str}
        return not has_only_scalars and any(
            map(_is_coerced_boolean, raw_value, value, strict=False)
        )
    return type(raw_value).__name__ == "bool" and type(value) in (int, float)  # includes numpy.bool


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `choices` nearest to `word`, or lists all."""
    choices = sorted(choices)
    if matches := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes none."


def get_config_keys(table: type[BaseModel]) -> list[str]:
    """Return the keys of `table` as they are spelled in a study file."""
    return [field.alias or name for name, field in table.model_fields.items()]


def create_unknown_key_error(section: str, key: str, valid_keys: Iterable[str]) -> InputError:
    """Return the error for a `key` of `section` that is not among `valid_keys`."""
    return InputError(
        f"{_join_key(section, key)}: unknown key. {format_suggestion(key, valid_keys)}"
    )


def validate_config[Table: BaseModel](
    table: type[Table], values: Mapping[str, Any], section: str
) -> Table:
    """Validate `values` as an instance of `table`.

    Args:
        table: The pydantic model.
        values: The values by key.
        section: The table's dotted name in the study, for error messages.

    Raises:
        InputError: A value is invalid. The message names the first such key.
    """
    try:
        result = table.model_validate(values)
    except ValidationError as validation_error:
        errors = validation_error.errors()
    else:
        for name, key in zip(table.model_fields, get_config_keys(table), strict=True):
            if key != "seed" and _is_over_max_integer(getattr(result, name)):
                raise InputError(f"{_join_key(section, key)}: should be at most {MAX_INTEGER:,}.")
        return result
    # An unknown key explains a missing one. Of a union's errors, the deepest is the most relevant.
    error = max(errors, key=lambda item: (item["type"] == "extra_forbidden", len(item["loc"])))
    path = [str(part) for part in error["loc"][:1]]
    if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
        raise create_unknown_key_error(section, path[0], get_config_keys(table))
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        raise cause
    dotted_key = _join_key(section, *path)
    if error["type"] in ("missing", "extra_forbidden"):
        raise InputError(f"{_join_key(section, *map(str, error['loc']))}: {error['msg'].lower()}.")
    if error["type"] == "value_error":
        raise InputError(f"{dotted_key}: {cause}")
    expectation = error["msg"].replace("Input should", "should")
    raise InputError(f"{dotted_key}: {expectation}, not {reprlib.repr(error['input'])}.")


def _is_over_max_integer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_over_max_integer, value))
    return isinstance(value, int) and abs(value) > MAX_INTEGER


def resolve_factory(name: str, built_in: Mapping[str, str], key: str) -> Callable[..., Any]:
    """Import and return the callable that `name` refers to.

    Args:
        name: A key of `built_in`, or "module:callable".
        built_in: The "module:callable" path of each built-in name.
        key: The study key whose value is `name`, for error messages.

    Raises:
        InputError: `name` is unknown, fails to import, or is not callable.
    """
    if name not in built_in and ":" not in name:
        raise InputError(f"{key}: there is no {name!r}. {format_suggestion(name, built_in)}")
    module, _, attribute = built_in.get(name, name).partition(":")
    try:
        factory: Callable[..., Any] = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"{key}: cannot load {name!r}: {type(error).__name__}: {error}") from error
    if not callable(factory):
        raise InputError(f"{key}: {name!r} is neither a function nor a class.")
    return factory


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of a user's `function`, whose annotations may name undefined types."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def instantiate_component(
    factory: Callable[..., Any],
    options: Mapping[str, Any],
    section: str,
    *arguments: Any,
    sibling_keys: Iterable[str] = (),
) -> Any:
    """Validate `options`, and return `factory(*arguments, **options)`.

    Args:
        factory: A pydantic model, or any other callable.
        options: The component's keys and values from the study.
        section: The table's name in the study, for error messages.
        arguments: Positional arguments. A pydantic model does not receive them.
        sibling_keys: The section's other keys, to suggest for a misspelled option.

    Raises:
        InputError: An option is unknown, missing or invalid.
    """
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        valid_keys, accepts_any_key = get_config_keys(factory), False
    else:
        parameters = list(get_signature(factory).parameters.values())[len(arguments) :]
        valid_keys = [
            parameter.name
            for parameter in parameters
            if parameter.kind is not parameter.VAR_POSITIONAL
        ]
        accepts_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key in options:
        if key not in valid_keys and not accepts_any_key:
            raise create_unknown_key_error(section, key, [*valid_keys, *sibling_keys])
    if isinstance(factory, type) and issubclass(factory, BaseModel):
        return validate_config(factory, options, section)
    try:
        get_signature(factory).bind(*arguments, **options)
    except TypeError as error:
        raise InputError(f"{section}: {error}.") from error
    return factory(*arguments, **options)


def add_default_methods[Base](
    component: object, base: type[Base], key: str, required_methods: Iterable[str]
) -> Base:
    """Return `component`, with the attributes of `base()` as defaults for those that it lacks.

    Raises:
        InputError: `component`, the value of the study key `key`, lacks one of `required_methods`.
    """
    for method in required_methods:
        if not hasattr(component, method):
            raise InputError(f"{key}: {type(component).__name__} has no method {method}().")
    return (
        component if isinstance(component, base) else cast(Base, _WithDefaults(component, base()))
    )


class _WithDefaults:
    def __init__(self, component: object, defaults: object) -> None:
        self._parts = component, defaults

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle looks up private names before `_parts` is set
            raise AttributeError(name)
        component, defaults = self._parts
        return getattr(component if hasattr(component, name) else defaults, name)


def _join_key(*parts: str) -> str:
    return ".".join(part for part in parts if part)
