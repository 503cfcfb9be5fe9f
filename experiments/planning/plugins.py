"""Locating, importing and serializing the plug-ins that a study names as "module:callable"."""

import ast
import base64
import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from fedgap.protocol.config import memory_tables, objects
from fedgap.protocol.config.settings import flatten_tables
from fedgap.protocol.config.study import Study
from fedgap.protocol.log.manifest import compute_file_checksum

_import_directories: list[str] = []  # the directory last appended to sys.path
_loaded_files: dict[str, tuple[Path, str]] = {}  # plug-in files there, with checksums


def find_module_names(studies: Iterable[Study]) -> set[str]:
    """Return the names of the plug-in modules of `studies`."""
    return {
        match[1]
        for study in studies
        for key, value in flatten_tables(study.model_dump()).items()
        if key.rpartition(".")[2] in objects.PLUG_IN_KEYS
        and (match := re.fullmatch(r"(\w[\w.]*):\w+", str(value)))
    }


def make_importable(
    studies: list[Study], study_directory: Path, pickles: Mapping[str, str]
) -> None:
    """Append `study_directory` to `sys.path`, and install the pickled objects.

    It goes last so that it shadows no installed package. A process that runs several studies, such
    as a notebook's, unloads the plug-ins when one of their files or the study directory changes.
    """
    for module in filter(objects.is_memory_table, pickles):
        objects.install_object(module, base64.b64decode(pickles[module]))
    if not find_module_names(studies):
        return
    is_new_directory = _import_directories != [str(study_directory)]
    if is_new_directory:
        kept_entries = [entry for entry in sys.path if entry not in _import_directories]
        sys.path[:] = [*kept_entries, str(study_directory)]
        _import_directories[:] = [str(study_directory)]
    changed = (
        not path.exists() or compute_file_checksum(path) != checksum
        for path, checksum in _loaded_files.values()
    )
    if is_new_directory or any(changed):
        for name in _loaded_files:
            module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            sys.modules.pop(module, None)
        _loaded_files.clear()
        importlib.invalidate_caches()
    for module in filterfalse(objects.is_memory_table, pickles):
        objects.install_object(module, base64.b64decode(pickles[module]))
    local_files = {
        name: path
        for name, path in find_source_files(studies).items()
        if path == study_directory / name
    }
    _loaded_files.update(
        {name: (path, compute_file_checksum(path)) for name, path in local_files.items()}
    )


def serialize_objects(studies: list[Study]) -> dict[str, str]:
    """Return the plug-ins and tables that were passed as Python objects, as base64 by name."""
    names = [
        name for name in find_module_names(studies) if name.startswith(objects.OBJECT_MODULE_PREFIX)
    ]
    names += memory_tables.MEMORY_TABLE_PATTERN.findall(
        str([study.data.options.get("path") for study in studies])
    )
    return {
        name: base64.b64encode(objects.get_object_bytes(name)).decode()
        for name in dict.fromkeys(names)
    }


def find_source_files(studies: Iterable[Study]) -> dict[str, Path]:
    """Return the source files of the plug-in modules, and of the sibling modules that they import.

    Each key is a path relative to the file's import root.
    """
    files: dict[str, Path] = {}
    for name in find_module_names(studies):
        package = name.partition(".")[0]
        has_source = not package.startswith(objects.OBJECT_MODULE_PREFIX) and package != "fedgap"
        if has_source and (spec := importlib.util.find_spec(package)):
            root = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or "")).parent
            files |= _collect_source_files(
                root, name if objects.is_installed(str(root)) else package
            )
    return dict(sorted(files.items()))


def _collect_source_files(root: Path, module_name: str) -> dict[str, Path]:
    """Return the files of `module_name` under `root`, and of its transitive imports there."""
    files: dict[str, Path] = {}
    pending, seen = [module_name], {module_name, "fedgap"}
    while pending:
        module_path = root.joinpath(*pending.pop().split("."))
        for path in filter(
            Path.is_file, (module_path.with_suffix(".py"), *module_path.rglob("*.py"))
        ):
            files[path.relative_to(root).as_posix()] = path
            if not objects.is_installed(str(path)):
                pending += (imported := _parse_imports(path.read_bytes()) - seen)
                seen |= imported
    return files


@lru_cache(1024)
def _parse_imports(source: bytes) -> set[str]:
    """Return the top-level modules that `source` imports. A syntax error is raised on import."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [
        node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level
    ]
    return {name.partition(".")[0] for name in names}
