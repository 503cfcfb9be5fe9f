"""Checksums of fedgap's source, which detect edits that leave the version number unchanged."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

import xxhash

# The packages that determine the contents of logs. The analyzer only reads them.
_CHECKSUMMED_PACKAGES = ("fedgap.client", "fedgap.experiments", "fedgap.protocol", "fedgap.server")
_COMPILERS = {"llvmlite", "numba"}
# Imports at the top level of a file. Parsing every file would add 0.3 s to each process.
_IMPORT_PATTERN = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def compute_source_checksum() -> str:
    """Return the checksum of all source that determines messages and logs, including kernels."""
    return compute_modules_checksum(_read_modules())


def compute_modules_checksum(modules: Iterable[str]) -> str:
    """Return the checksum of the named `modules`, independent of location and line endings."""
    texts = (f"{name}\0{_read_modules()[name][1]}\0" for name in sorted(modules))
    return xxhash.xxh3_64_hexdigest("".join(texts).encode())


@cache
def find_kernel_modules(package: str) -> frozenset[str]:
    """Return the modules in `package` that can define kernels, and their transitive imports.

    A module can define kernels if it imports a compiler, or a module that imports one.
    """
    compiler_importers = {name for name in _read_modules() if _find_imports(name) & _COMPILERS}
    visited: set[str] = set()
    frontier = {
        name
        for name in _read_modules()
        if name in compiler_importers or _find_imports(name) & compiler_importers
    }
    frontier = {name for name in frontier if name.startswith(f"{package}.")}
    while frontier:
        visited |= frontier
        frontier = (
            {imported for name in frontier for imported in _find_imports(name)}
            - _COMPILERS
            - visited
        )
    return frozenset(visited)


@cache
def read_source_files() -> dict[str, str]:
    """Return the text of each of fedgap's Python files, by its path in an installation."""
    texts_by_path = {}
    # In a checkout, these packages are sibling directories.
    for package in ("fedgap", "fedgap.analyzer", *_CHECKSUMMED_PACKAGES):
        spec = find_spec(package)
        assert spec and spec.origin
        directory = Path(spec.origin).parent
        for path in directory.rglob("*.py"):
            components = (*package.split("."), *path.relative_to(directory).with_suffix("").parts)
            if all(map(str.isidentifier, components)):  # skip editors' backup files
                texts_by_path[f"{'/'.join(components)}.py"] = path.read_text(encoding="utf-8")
    return texts_by_path


@cache
def _read_modules() -> dict[str, tuple[str, str]]:
    """Return the package and text of each module in `_CHECKSUMMED_PACKAGES`, by module name."""
    texts_by_name = {
        path.removesuffix(".py").replace("/", "."): text
        for path, text in read_source_files().items()
    }
    return {
        name.removesuffix(".__init__"): (name.rpartition(".")[0], text)
        for name, text in texts_by_name.items()
        if name.startswith(_CHECKSUMMED_PACKAGES)
    }


@cache
def _find_imports(module: str) -> set[str]:
    """Return the compilers and fedgap modules that `module` imports at its top level."""
    package, text = _read_modules()[module]
    imported_modules = set()
    for origin, names in _IMPORT_PATTERN.findall(text):
        origin = origin and resolve_name(origin, package)
        for name in re.findall(r"[\w.]+", names):
            submodule = f"{origin}.{name}"
            imported = submodule if submodule in _read_modules() else origin or name
            imported_modules.add(
                imported if imported in _read_modules() else imported.partition(".")[0]
            )
    return {name for name in imported_modules if name in _read_modules() or name in _COMPILERS}
