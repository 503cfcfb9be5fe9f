"""The bundled studies. The first line of each file says what it shows."""

from pathlib import Path

from fedgap.protocol.config.components import format_suggestion
from fedgap.protocol.errors import InputError

_DIRECTORY = Path(__file__).parent


def list_names() -> list[str]:
    """Return the sorted names of the examples."""
    return sorted(file.stem for file in _DIRECTORY.glob("*.toml"))


def get_path(name: str) -> Path:
    """Return the study file of the example `name`. Raise `InputError` if there is none."""
    if name not in list_names():
        raise InputError(f"There is no example {name!r}. {format_suggestion(name, list_names())}")
    return _DIRECTORY / f"{name}.toml"


def read_summary(name: str) -> str:
    """Return the one-line description of the example `name`."""
    return get_path(name).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
