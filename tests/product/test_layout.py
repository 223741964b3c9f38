"""How the tests themselves are arranged."""

import ast
from pathlib import Path

TESTS = Path(__file__).parents[1]


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (getattr(node, "module", None) or "").split(".")
            yield from (part for alias in node.names for part in alias.name.split("."))


def test_no_file_imports_a_test_file():
    """What tests share belongs in a support module."""
    test_files = {"conftest"} | {file.stem for file in TESTS.rglob("test_*.py")}
    imports = [(file.name, name) for file in TESTS.rglob("*.py") for name in imported_names(file) if name in test_files]
    assert not imports
