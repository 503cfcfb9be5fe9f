"""python -m benchmarks [PART]...: the tables of docs/benchmarks.md, with the peers in the same run."""

import argparse
import importlib

PARTS = [
    "federations",
    "modules",
    "fashion",
    "runtimes",
    "ray_driver",
    "devices",
    "quantizers",
    "low_rank",
    "curves",
    "low_dim",
    "wide",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; or all")
for part in parser.parse_args().parts or PARTS:
    importlib.import_module(f"benchmarks.{part}").main()
