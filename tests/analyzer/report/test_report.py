"""report.html in a browser: at phone width, in print and in dark mode."""

import base64
import re
import shutil
import subprocess
from decimal import Decimal
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import fedgap

NAMES = ["<script>alert(1)</script>", "=1+1", "Zürich & <b>Bern</b>", "_$x^$ 東京\x1b"]
LINKS = "uplink.bits_per_parameter, downlink.bits_per_parameter"
A4_WIDTH = 718  # pixels, within margins of 1 cm

# Elements that overflow the page, their own box, or their figure's panel.
CLIPPED = """() => [...document.querySelectorAll('article *')].filter(element => {
    const box = element.getBoundingClientRect(), panel = element.ownerSVGElement?.getBoundingClientRect();
    if (panel) return element.tagName == 'text' && (box.left < panel.left - 1 ||
        box.right > panel.right + 1 || box.top < panel.top - 1 || box.bottom > panel.bottom + 1);
    return box.left < 0 || box.right > document.documentElement.clientWidth + 1 ||
        (element.clientWidth > 0 && element.scrollWidth > element.clientWidth + 1);
}).map(element => element.tagName + ' ' + element.textContent.slice(0, 60))"""
# Numbers in tables that are broken over two lines.
BROKEN = """() => [...document.querySelectorAll('td')].filter(element => {
    const text = element.firstChild, range = document.createRange();
    return /^[-+0-9]/.test(text?.data) && [...text.data.matchAll(/[0-9.]+/g)].some(number => {
        range.setStart(text, number.index); range.setEnd(text, number.index + number[0].length);
        return range.getClientRects().length > 1;
    });
}).map(element => element.textContent)"""
# A panel's texts and dots, each with the middle of its box.
MARKS = """panel => {
    const middle = element => {
        const box = element.getBoundingClientRect();
        return [box.x + box.width / 2, box.y + box.height / 2];
    };
    return [[...panel.querySelectorAll('text')].map(element => [element.textContent, ...middle(element)]),
            [...panel.querySelectorAll('[id^=values] use')].map(middle)];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a report, expanded, and checks its requests and layout."""

    def open_report(analysis):
        page, requested_urls = browser.new_page(viewport={"width": A4_WIDTH, "height": 800}), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(analysis.report.as_uri())
        assert requested_urls == [analysis.report.as_uri()]
        assert not page.locator("script").count()

        page.emulate_media(media="print")
        assert page.evaluate(CLIPPED) == page.evaluate(BROKEN) == []
        if shutil.which("pdftotext"):
            page.pdf(path=tmp_path / "a4.pdf", format="A4")
            line = ["pdftotext", "-raw", tmp_path / "a4.pdf", "-"]
            printed = "".join(subprocess.run(line, capture_output=True, text=True).stdout.split())
            for entry in page.locator("tbody tr:last-child td:last-child").all_text_contents():
                assert "".join(entry.split()) in printed

        page.emulate_media(media="screen")
        page.set_viewport_size({"width": 390, "height": 800})
        page.evaluate(
            "document.querySelectorAll('details').forEach(element => element.open = true)"
        )
        assert page.evaluate(CLIPPED) == page.evaluate(BROKEN) == []
        assert not {"nan", "None", "inf"} & set(page.inner_text("body").split())
        links = page.locator("figure a").evaluate_all("all => all.map(a => [a.download, a.href])")
        saved = {
            path.name: path.read_bytes() for path in analysis.run_directory.glob("figures/*.svg")
        }
        assert {name: base64.b64decode(link.split(",")[1]) for name, link in links} == saved
        assert all(ElementTree.fromstring(item).tag.endswith("svg") for item in saved.values())
        return page

    return open_report


def get_headings(page):
    return page.locator("h2").all_inner_texts()


def get_text(page):
    return " ".join(page.inner_text("body").split())


def get_panel(page, figure, index):
    return page.locator(f"figure:has(a[download='{figure}.svg']) svg").nth(index)


def read_column(page, title, header):
    """The first number of each entry under this header, in the first table of this title."""
    table = page.locator(f"details:not(.cell):has(> summary:text-matches('^{title}'))").first
    index = table.locator("th").all_text_contents().index(header) + 1
    entries = table.locator(f"tbody tr:not(.total) td:nth-child({index})").all_text_contents()
    return [entry.split()[0] for entry in entries]


def read_plotted_values(panel, is_vertical):
    """Return the values of a panel's markers, interpolated from its ticks, and the pixel size."""
    texts, dots = panel.evaluate(MARKS)
    ticks = [
        (x, y, float(t.replace("−", "-"))) for t, x, y in texts if re.fullmatch(r"−?[\d.]+", t)
    ]
    bottom = max(y for _, y, _ in ticks) - 2
    positions, values = zip(
        *((y if is_vertical else x, value) for x, y, value in ticks if (y < bottom) == is_vertical),
        strict=True,
    )
    slope, offset = np.polyfit(positions, values, 1)
    return slope * np.array(dots)[:, int(is_vertical)] + offset, abs(slope)


def assert_plot_matches(panel, numbers, is_vertical=False, skip=0):
    """Assert that each marker is at its value, to within two pixels and the last digit."""
    drawn, pixel = read_plotted_values(panel, is_vertical)
    assert 1 < len(numbers) <= len(drawn) - skip
    for dot, number in zip(drawn[skip:], numbers, strict=False):
        rounding = 0.5 * 10.0 ** -len(number.partition(".")[2])
        assert dot == pytest.approx(float(number), abs=2 * pixel + rounding)


def test_report_describes_study_and_plots_match_tables(run_study, open_report):
    page = open_report(run_study("digits", {"replicates.datasets": 4, "rounds": 4}))
    for phrase in ("handwritten digits", "network (64-32-10)", "cross-entropies, in nats"):
        assert phrase in page.inner_text(".about")
    assert "The clients' gaps do not differ by more than chance." in get_text(page)
    assert get_headings(page) == ["The gap, client by client", "Learning curves", "The bit ledger"]
    assert not re.search("λ|lautum|Gibbs|Theorem", get_text(page))
    assert "bits a client so far, both ways (log scale)" in get_text(page)
    assert_plot_matches(get_panel(page, "gaps", 1), read_column(page, "Loss", "gap"))
    assert_plot_matches(
        get_panel(page, "learning-curves", 1),
        read_column(page, "Mean over", "gap"),
        is_vertical=True,
    )

    page.emulate_media(color_scheme="dark")
    style = page.locator("article").evaluate("element => getComputedStyle(element).backgroundColor")
    assert max(map(int, re.findall(r"\d+", style))) < 50


def test_terms_are_defined_before_theorems(run_study, open_report, pytestconfig):
    page = open_report(run_study(pytestconfig.rootpath / "tests/fixtures/vote.toml"))
    assert {"The meta-algorithm", "The gap as information"} <= set(get_headings(page))
    positions = [
        get_text(page).index(item) for item in ("Bermudez", "lautum", "Gibbs learner", "Theorem 21")
    ]
    assert positions == sorted(positions)
    assert "Theorem 25" in get_text(page)


def test_gap_components_share_an_axis(run_study, open_report):
    page = open_report(run_study("gaussian-mean", {"data.spread": 1, "replicates.datasets": 64}))
    for skip, name in ((0, "out-of-sample gap"), (5, "participation gap")):
        assert_plot_matches(
            get_panel(page, "parts", 0), read_column(page, "The gap.s two", name), skip=skip
        )


def make_table_study(path, names, rows, model):
    x, noise = np.random.default_rng(0).normal(size=(2, len(names) * rows))
    y = np.where(x > noise, "=ill", "<i>well") if model == "logistic" else x + noise
    pd.DataFrame({"who": names * rows, "x": x, "y": y}).to_csv(path, index=False)
    data = {"source": "file", "path": str(path), "client_column": "who", "target": "y"}
    return {"rounds": 4, "data": data, "model": {"kind": model}, "replicates": {"datasets": 16}}


@pytest.mark.parametrize("clients", [42, 200])
def test_many_clients_with_long_names_are_listed_in_order(
    run_study, open_report, tmp_path, clients
):
    names = [
        f"{'Universitätsklinikum' * 3} of Somewhere-upon-Sea, ward {k}" for k in range(clients)
    ]
    page = open_report(run_study(make_table_study(tmp_path / "wards.csv", names, 20, "linear")))
    assert "predict “y” from 1 column of wards.csv" in page.inner_text(".about")
    assert set(names) <= set(page.locator("td").all_text_contents())
    gaps = read_column(page, "Loss", "gap")
    rounding = np.array([0.5 * 10.0 ** Decimal(gap).as_tuple().exponent for gap in gaps])
    differences = np.diff([*map(float, gaps)])  # each gap is rounded to suit its own interval
    assert len(gaps) == clients
    assert (differences <= rounding[:-1] + rounding[1:]).all()
    assert_plot_matches(get_panel(page, "gaps", 1), gaps, is_vertical=clients > 42)


def test_sweep_report_shows_verdict_and_every_cell(run_study, make_small_study, open_report):
    cells = [["fedavg", bits, bits] for bits in (1, 2, 4, 8, 32)] + [["none", 32, 32]]
    changes = {"data.samples": 12, "clients": 8, "rounds": 20, "replicates.datasets": 32}
    analysis = run_study(
        make_small_study(changes | {"sweep": {f"server.algorithm, {LINKS}": cells}})
    )
    page, (verdict,) = open_report(analysis), analysis["sweep"]["budgets"]
    chosen = next(item for item in verdict["budgets"] if item["within"])
    assert f"enough: {chosen['label']}" in get_panel(page, "tradeoff", 1).text_content()
    assert re.search(
        r"each client alone: [\d.]+, off the scale", get_panel(page, "tradeoff", 0).text_content()
    )
    drawn, pixel = read_plotted_values(get_panel(page, "tradeoff", 1), is_vertical=True)
    changes = [100 * item["relative_risk"]["value"] for item in verdict["budgets"]]
    assert drawn[-2:] == pytest.approx(changes[-2:], abs=2 * pixel)
    assert 5 / pixel > 20  # the tolerance stands well clear of 0
    assert page.locator("details.cell:has(table)").count() == len(cells)


def test_sweep_report_shows_failed_cell(run_study, make_small_study, open_report):
    sweep = {LINKS: [1, 4, 32], "data.samples": [10, 40], "client.lr": [0.05, 50]}
    page = open_report(
        run_study(
            make_small_study({"uplink.codec": "auto", "downlink.codec": "auto", "sweep": sweep})
        )
    )
    assert {"Risk and gap against bits", "Rates", "Every cell"} <= set(get_headings(page))
    assert "diverged" in page.locator("details.cell").nth(1).inner_text()


def test_failed_study_report_has_no_sections(run_study, make_small_study, open_report, tmp_path):
    with pytest.raises(fedgap.FedgapError):
        run_study(make_small_study({"client.lr": 1e12}), out=tmp_path / "lost")
    page = open_report(fedgap.analyze(tmp_path / "lost"))
    assert "There are no results (failed)" in get_text(page)
    assert get_headings(page) == []


def test_flower_app_report(open_report, tmp_path, pytestconfig):
    run_directory = shutil.copytree(
        pytestconfig.rootpath / "tests/fixtures/format-1/app", tmp_path / "app"
    )
    page = open_report(fedgap.analyze(run_directory))
    assert "Flower app" in page.inner_text(".about")
    assert {"The gap, client by client", "The bit ledger"} <= set(get_headings(page))
    assert_plot_matches(
        get_panel(page, "learning-curves", 1),
        read_column(page, "Mean over", "gap"),
        is_vertical=True,
    )


@pytest.mark.parametrize("clients", [4, 2], ids=["fixed", "drawn"])
def test_client_names_are_escaped(run_study, open_report, tmp_path, clients):
    analysis = run_study(
        make_table_study(tmp_path / "t.csv", NAMES, 50, "logistic"), {"clients": clients}
    )
    page = open_report(analysis)
    assert set(NAMES[:3]) <= set(page.locator("td").all_text_contents())
    assert "_$x^$ 東京" in get_panel(page, "gaps", 0).text_content()
    assert not page.locator("td b, td i, th b, figcaption i, summary i").count()
    assert "&lt;script&gt;" in analysis._repr_html_()
    assert "<script" not in analysis._repr_html_()


def test_negative_loss_uses_linear_axes(
    run_study, make_small_study, open_report, tmp_path, monkeypatch
):
    (tmp_path / "shifted.py").write_text("def loss(out, y):\n    return (out - y) ** 2 - 100\n")
    monkeypatch.chdir(tmp_path)
    changes = {"model.loss": "shifted:loss", "data.samples": 40, "sweep": {LINKS: [1, 8, 32]}}
    analysis = run_study(make_small_study(changes | {"replicates.datasets": 48}))
    page, (verdict,) = open_report(analysis), analysis["sweep"]["budgets"]
    coarse = verdict["budgets"][0]
    assert 0 < coarse["relative_risk"]["value"] < 0.05 < coarse["gain_lost"]["low"]
    assert coarse["within"] is False
    assert "the starting model" in verdict["answer"]
    assert "Test risk (log scale)" not in get_text(page)
    assert "shifted:loss" in get_text(page)
    assert_plot_matches(
        get_panel(page, "cells", 0), read_column(page, "Mean over clients$", "test risk")
    )


def test_stale_figure_is_removed_and_user_file_is_kept(run_study):
    figures = (
        run_study("gaussian-mean", {"client.noise": 1, "replicates.datasets": 256}).run_directory
        / "figures"
    )
    shutil.copy(figures / "triangles.svg", figures / "mine.svg")
    fedgap.analyze(figures.parent, {"analysis.lambda": -1})
    assert not (figures / "triangles.svg").exists()
    assert (figures / "mine.svg").exists()


def test_points_are_sorted_when_rounds_vary_with_bits(run_study, make_small_study, open_report):
    cells = [[1, 8, 8], [2, 4, 4], [8, 1, 1], [4, 2, 2]]
    page = open_report(run_study(make_small_study({"sweep": {f"rounds, {LINKS}": cells}})))
    x_positions = [x for x, _ in get_panel(page, "tradeoff", 0).evaluate(MARKS)[1]]
    assert len(x_positions) == 4
    assert x_positions == sorted(x_positions)
    assert "with rounds in step" in get_text(page)
    assert "Rates" not in get_headings(page)
