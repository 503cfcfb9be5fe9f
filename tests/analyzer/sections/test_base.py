"""A new section needs one class and one registration, and then appears in every output."""

import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import pytest

from fedgap.analyzer import analysis as registry
from fedgap.analyzer.report.document import (
    CsvSheet,
    Figure,
    Heading,
    KeyMetric,
    Panel,
    PlotSeries,
    Summary,
)
from fedgap.analyzer.sections.base import Section
from fedgap.analyzer.sections.rows import ClientRowsView
from fedgap.analyzer.stats.estimate import Estimate, make_estimate


class DoubledClientGap(NamedTuple):
    name: str
    doubled_gap: Estimate


class DoubledMeanGap(NamedTuple):
    doubled_gap: Estimate


@dataclass(frozen=True)
class DoublingSection(Section):
    factor: int
    mean: DoubledMeanGap
    clients: list[DoubledClientGap]
    _hidden: str = "private"

    @classmethod
    def from_context(cls, context):
        *clients, mean = ((context.gaps.gap * 2)[k].to_estimate() for k in range(4))
        rows = [
            DoubledClientGap(*fields)
            for fields in zip(context.cell.client_names, clients, strict=True)
        ]
        return cls(2, DoubledMeanGap(mean), rows, notes=["Twice is more."])

    def build_blocks(self):
        view, bins = ClientRowsView(self.clients, self.mean, "doubled_gap"), [0, 1, 2]
        yield Summary(f"Twice the gap is {self.mean.doubled_gap}.")
        yield KeyMetric("Doubled gap", self.mean.doubled_gap, show_in_sweep=True)
        yield Heading("Doubling")
        yield view.build_table("Twice the gap", ["doubled_gap"])
        yield view.build_figure("doubled", "By client.", {"Doubled": ["doubled_gap"]})
        counts = [make_estimate(count, count - 1, count + 1) for count in (5, 30, 400)]
        panels = [
            Panel(style, [PlotSeries("counts", counts, bins, style)], scale=scale)
            for style, scale in (("steps", "log"), ("bars", "linear"))
        ]
        yield Figure("histograms", "Two kinds.", panels)
        yield CsvSheet("twice", {"client": [row.name for row in self.clients], "text": ["=1"] * 3})


@pytest.fixture
def register_section(monkeypatch):
    monkeypatch.setattr(registry, "SECTIONS", [*registry.SECTIONS, DoublingSection])


def test_section_appears_in_json_terminal_html_and_csv(
    register_section, run_study, make_small_study
):
    analysis = run_study(make_small_study())
    (cell,) = analysis["cells"]
    assert cell["factor"] == 2
    assert "Twice is more." in cell["notes"]
    assert "private" not in repr(cell)
    for row in (cell["mean"], *cell["clients"]):
        assert row["doubled_gap"] == pytest.approx({k: 2 * v for k, v in row["gap"].items()})
    terminal, page = str(analysis), analysis.report.read_text()
    assert "doubled gap" in terminal
    assert "Twice the gap is" in terminal.splitlines()[-1]
    assert page.index("Twice the gap is") < page.index("<h2>") < page.index("<h2>Doubling</h2>")
    assert {"doubled", "histograms"} <= {
        path.stem for path in analysis.run_directory.glob("figures/*")
    }
    assert len(analysis.to_frame().query("quantity == 'doubled_gap'")) == 4
    assert pd.read_csv(analysis.run_directory / "twice.csv").values.tolist()[2] == [0, 2, "'=1"]


def test_sweep_lists_and_plots_the_section(register_section, run_study, make_small_study):
    analysis = run_study(make_small_study({"sweep": {"uplink.bits_per_parameter": [2, 4]}}))
    assert "doubled gap" in str(analysis)
    for figure in ("tradeoff", "cells"):
        assert "Doubled gap" in (analysis.run_directory / f"figures/{figure}.svg").read_text()
    assert pd.read_csv(analysis.run_directory / "twice.csv").cell.tolist() == [0, 0, 0, 1, 1, 1]


def test_terminal_output_does_not_import_matplotlib(analyze_study, make_small_study):
    script = (
        "import sys, fedgap; str(fedgap.Analysis.from_directory(sys.argv[1])); print(*sys.modules)"
    )
    command = [sys.executable, "-P", "-c", script, analyze_study(make_small_study()).run_directory]
    assert "matplotlib" not in subprocess.check_output(command, text=True).split()
