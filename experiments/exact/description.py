"""Document blocks for the results of `exact`."""

from collections.abc import Iterator
from typing import Any

from fedgap.analyzer.report.document import DocumentBlock, Heading, ReportTable
from fedgap.analyzer.report.formatting import format_settings
from fedgap.analyzer.sections.rows import get_field_title
from fedgap.analyzer.theory.labels import FAMILY_LABELS, TERM_LABELS, format_vector

Json = dict[str, Any]

_RISK_KEYS, _GAP_COMPONENT_KEYS = (
    ("train_risk", "test_risk", "gap"),
    ("out_of_sample_gap", "participation_gap"),
)


def describe_results(result: Json) -> Iterator[DocumentBlock]:
    """Yield the blocks of every cell in `result`, the return value of `exact`."""
    for cell in result.get("cells", [result]):
        name = ", ".join(filter(None, [result["name"], format_settings(cell["settings"])]))
        yield Heading(
            f"{name}: exact, over {cell['types']:,} types of dataset and {cell['rounds']:,} rounds."
        )
        yield from _describe_cell(cell)


def _describe_cell(cell: Json) -> Iterator[DocumentBlock]:
    clients = cell["clients"]
    columns = _RISK_KEYS + _GAP_COMPONENT_KEYS * any(
        client["participation_gap"] for client in clients
    )
    rows = [
        [client["name"], *(_format_number(client[key]) for key in columns)] for client in clients
    ]
    yield ReportTable(
        "Loss", ["client", *map(get_field_title, columns)], rows, truncation_hint="in --json"
    )
    for key, (symbol, heading) in FAMILY_LABELS.items():
        rows = [[client["name"], *_format_terms(client[key])] for client in clients]
        yield ReportTable(
            heading,
            ["client", symbol, *TERM_LABELS.values(), "bounds on J"],
            rows,
            truncation_hint="in --json",
        )
    rows = [row for client in clients for row in _format_components(client)]
    points = "; ".join(",".join(map(str, client_points)) for client_points in cell["dataset"])
    headers = ["client", "last vote received", "weight", "distribution of models"]
    yield ReportTable(
        f"Meta-algorithms on the dataset {points}", headers, rows, truncation_hint="in --json"
    )
    traits = cell["traits"] | {f"client {client['name']}": client["traits"] for client in clients}
    reasons = {
        reason
        for client in clients
        for key in FAMILY_LABELS
        for reason in client[key]["reasons"].values()
    }
    lines = [
        f"{component.capitalize()}: {', '.join(names)}."
        for component, names in traits.items()
        if names
    ]
    yield "\n".join([*lines, *(f"n/a: {reason}" for reason in sorted(reasons))])


def _format_terms(family: Json) -> list[str]:
    bounds = family["j_bounds"]
    j_range = "n/a" if bounds is None else f"{bounds['lower']:.3g} to {bounds['upper']:.3g}"
    return [
        f"{family['parameter']:g}",
        *(_format_number(family[key]) for key in TERM_LABELS),
        j_range,
    ]


def _format_components(client: Json) -> list[list[str]]:
    meta = client["meta_algorithm"]
    components = [component for component in meta["components"] if component["heard"] is not None]
    components.append({"heard": "mixture", "weight": 1, "law": meta["law"]})
    return [
        [
            client["name"],
            str(component["heard"]),
            f"{component['weight']:.4f}",
            format_vector(component["law"]),
        ]
        for component in components
    ]


def _format_number(value: float | None) -> str:
    return "n/a" if value is None else f"{round(value, 12) + 0:.6g}"
