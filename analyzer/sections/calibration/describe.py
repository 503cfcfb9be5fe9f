"""Report blocks (text, tables and figures) for calibration and thresholds."""

from collections.abc import Iterator, Mapping

from fedgap.analyzer.report.document import (
    GRAY,
    DocumentBlock,
    Explanation,
    Figure,
    Heading,
    OmissionReason,
    Panel,
    PlotSeries,
    ReportTable,
    Summary,
)
from fedgap.analyzer.sections.calibration.metrics import CalibrationMetrics, SplitCalibration
from fedgap.analyzer.stats.estimate import Estimate

_TITLES = {
    "observed_rate": "observed rate",
    "predicted_rate": "predicted rate",
    "calibration_offset": "observed − predicted",
    "calibration_slope": "calibration slope",
    "brier": "Brier score",
    "brier_skill": "Brier skill",
    "threshold": "threshold",
    "sensitivity": "sensitivity",
    "precision": "precision",
}
_MAX_TERMINAL_CLIENTS = 24  # with more clients, only the HTML report lists them
_THRESHOLD_KEYS = ("threshold", "sensitivity", "precision")
_CLIENT_KEYS = ("calibration_offset", "calibration_slope", "brier", "threshold", "sensitivity")


def describe_calibration(
    positive: str, specificity: float, held_out: SplitCalibration, left_out: SplitCalibration | None
) -> Iterator[DocumentBlock]:
    """Yield the section's blocks. `positive` is the name of the positive class."""
    splits = {"held-out rows": held_out} | ({"a new client's rows": left_out} if left_out else {})
    specificity_label = f"{100 * specificity:g}% specificity"
    yield from map(
        Summary, _describe_findings(positive, specificity_label, held_out.overall, left_out)
    )
    yield Heading("Probabilities and thresholds")
    yield Explanation(
        "A model is calibrated if, of the rows to which it gives a probability p, a fraction p is "
        "positive. The calibration slope is then 1; below 1, its probabilities are too extreme. The "
        "Brier score is their mean squared error, and its skill is 0 for a constant and 1 at best. "
        "The threshold is the probability above which a row must be called positive to get the stated "
        "specificity. Precision is the fraction of the rows above it that are positive."
    )
    yield _build_figure(splits)
    rows = [
        [
            title + f" at {specificity_label}" * (key in _THRESHOLD_KEYS),
            *(getattr(split.overall, key) for split in splits.values()),
        ]
        for key, title in _TITLES.items()
    ]
    yield ReportTable(f"Probabilities of “{positive}”, over all rows", ["", *splits], rows)
    for split_name, split in splits.items():
        points = [(f"{100 * point.specificity:g}%", *point[1:]) for point in split.operating_points]
        yield ReportTable(
            f"Thresholds on {split_name}", ["specificity", *_THRESHOLD_KEYS], points, (), 0
        )
        yield ReportTable(
            f"Each client{' when left out' * (split is left_out)}, with a threshold of its own "
            f"for {specificity_label}",
            ["client", "positives", *(_TITLES[key] for key in _CLIENT_KEYS)],
            [
                [row.name, f"{row.positives:,}", *(getattr(row, key) for key in _CLIENT_KEYS)]
                for row in split.clients
            ],
            terminal_rows=_MAX_TERMINAL_CLIENTS
            * (split is held_out and 1 < len(split.clients) <= _MAX_TERMINAL_CLIENTS),
        )
    all_metrics = [row for split in splits.values() for row in (split.overall, *split.clients)]
    reasons: dict[str, dict[str, None]] = {}
    for key, title in _TITLES.items():
        for row in all_metrics:
            if reason := getattr(row, key).reason:
                reasons.setdefault(reason, {})[title] = None
    for reason, titles in reasons.items():
        yield OmissionReason(f"Where {' or '.join(titles)} is n/a, {reason}.")


def _describe_findings(
    positive: str,
    specificity_label: str,
    overall: CalibrationMetrics,
    left_out: SplitCalibration | None,
) -> Iterator[str]:
    if overall.sensitivity.is_known:
        new_client = left_out.overall.sensitivity if left_out else Estimate()
        yield (
            f"At {specificity_label}, which takes a threshold of "
            f"{_format_probability(overall.threshold.value)}, the model finds "
            f"{_format_percentage(overall.sensitivity)} of the fresh rows that are “{positive}”"
            + (
                f", and {_format_percentage(new_client)} at a new client."
                if new_client.is_known
                else "."
            )
        )
    offset, slope = overall.calibration_offset, overall.calibration_slope
    if offset.low > 0 or offset.high < 0:
        yield (
            f"The probabilities are too {'low' if offset.low > 0 else 'high'}: they average "
            f"{overall.predicted_rate.value:.1%}, where {overall.observed_rate.value:.1%} of the "
            "rows are positive."
        )
    if slope.low > 1 or slope.high < 1:
        defect = "too close together" if slope.low > 1 else "too extreme"
        yield f"The probabilities are {defect}: the calibration slope is {slope}, where 1 is right."


def _format_probability(value: float) -> str:
    """Keep 3 significant digits of the distance to 0 or 1, so 0.9996 does not round to 1."""
    return f"{value:.3g}" if value < 0.5 else f"{1 - float(f'{1 - value:.3g}'):.12g}"


def _format_percentage(fraction: Estimate) -> str:
    return f"{fraction.value:.0%} ({fraction.low:.0%} to {fraction.high:.0%})"


def _build_figure(splits: Mapping[str, SplitCalibration]) -> Figure:
    curves, points = [], []
    for split_name, split in splits.items():
        if split.calibration:
            predicted, observed = zip(*split.calibration, strict=True)
            curves.append(PlotSeries(split_name, observed, predicted))
            specificities = [point.specificity for point in split.operating_points]
            points.append(
                PlotSeries(
                    split_name, [p.sensitivity for p in split.operating_points], specificities
                )
            )
    if x := sorted(value for curve in curves for value in curve.x):
        curves.append(PlotSeries("calibrated", x, x, "reference", GRAY))
    panels = [
        Panel("Share that is positive", curves, "predicted probability"),
        Panel("Sensitivity", points, "specificity", required_values=(0, 1)),
    ]
    caption = "Calibration in bins of equally many predictions, and what each threshold finds."
    return Figure("calibration", caption, panels)
