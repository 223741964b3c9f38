"""The manual keeps up with the code."""

import runpy
from pathlib import Path

import pytest

from graph_proposer.checkpoint.policy import Finding
from graph_proposer.serving.options import Options

DOCS = Path(__file__).parents[2] / "docs"
with_current_tables = runpy.run_path(str(DOCS / "tables.py"))["with_current_tables"]


def test_the_reference_has_the_current_tables():
    page = (DOCS / "reference.md").read_text()
    assert page == with_current_tables(page), "Run `make docs`."


def test_a_table_with_no_place_is_an_error():
    page = (DOCS / "reference.md").read_text().replace("<!-- table: Fallback -->", "")
    with pytest.raises(ValueError, match="Fallback"):
        with_current_tables(page)


@pytest.mark.parametrize(
    ("page", "names"),
    [("configuration.md", list(Options.model_fields)), ("check.md", [finding.code for finding in Finding])],
)
def test_every_option_and_problem_code_has_a_row(page, names):
    first_cells = [line.split("|")[1] for line in (DOCS / page).read_text().splitlines() if line.startswith("|")]
    assert not [name for name in names if not any(f"`{name}`" in cell for cell in first_cells)]
