"""Fails if any of fedgap's modules import each other in a circle.

Imports inside functions, those for type checking and `import_module("a.name")` all count.
"""

import graphlib
import re
import sys
from pathlib import Path

import grimp

graph = grimp.build_graph("fedgap", cache_dir=None)
imports = {name: graph.find_modules_directly_imported_by(name) for name in sorted(graph.modules)}
for path in Path("fedgap").rglob("*.py"):
    name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    by_name = re.findall(r'import_module\(\s*"([\w.]+)"', path.read_text())
    imports[name] = imports.get(name, set()) | set(by_name)
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"These modules import each other: {' -> '.join(reversed(error.args[1]))}")
print(f"No import circle among {len(graph.modules)} modules.")
