"""Table exports and chart axes."""

import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from eco_dist.report.charts import compute_ticks
from eco_dist.report.tables import Mean, Table

MARKUP_FRAGMENTS = [*"\\`*_[]()<>|~&$#!@%^{}=+-:\"',.a1 \n", "<b>", "&amp;", "http://a.b", "www.a.b", "±"]
markup_texts = st.lists(st.sampled_from(MARKUP_FRAGMENTS), min_size=1).map("".join).filter(str.strip)


def build_table(text):
    return Table("T", [{"Run": text, f"{text}.": Mean(-1.5)}])


def collapse_whitespace(text):
    return " ".join(text.split())


@given(markup_texts)
def test_markdown_export_renders_user_text_literally(text):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(build_table(text).to_markdown())
    _title, _first_heading, _second_heading, *cells = (token.children for token in tokens if token.type == "inline")
    parsed_cells = [[(child.type, child.content) for child in cell] for cell in cells]
    assert parsed_cells == [[("text", collapse_whitespace(text))], [("text", "-1.50")]]


@given(markup_texts)
def test_csv_export_contains_no_formula(text):
    headings, (text_cell, number_cell) = csv.reader(io.StringIO(build_table(text).to_csv()))
    assert text_cell in (collapse_whitespace(text), f"'{collapse_whitespace(text)}")
    assert number_cell == "-1.5"
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in (text_cell, *headings))


@given(markup_texts)
def test_latex_export_escapes_every_special_character(text):
    body_line = build_table(text).to_latex().splitlines()[6]
    text_cell = re.fullmatch(r" \{\}(.*?) +& +-1\.50 \\\\", body_line)[1]
    masked_cell = re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]|\$\\pm\$", "?", text_cell)
    assert len(masked_cell) == len(collapse_whitespace(text))
    assert set(masked_cell).isdisjoint("\\#$%&_{}~^<>|")


def test_exports_keep_numeric_text_and_digits_unchanged():
    table = Table("T", [{"Run": "007", "F1": Mean(50)}, {"Run": "1e3", "F1": Mean(7.5)}])
    for text in (table.to_markdown(), table.to_latex()):
        assert all(cell in text for cell in ("007", "1e3", "50.00", "7.50"))


@given(st.lists(st.floats(-1e12, 1e12), min_size=1))
def test_ticks_are_few_and_span_the_values(values):
    ticks = compute_ticks(values)
    tolerance = 1e-9 * (ticks[-1] - ticks[0])
    assert 2 <= len(ticks) <= 8
    assert ticks[0] - tolerance <= min(values) and max(values) <= ticks[-1] + tolerance
