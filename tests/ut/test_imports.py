"""import-linter holds the other rules on imports. It cannot see the programs that tests keep in strings."""

import re

import pytest

from tests.support.paths import ROOT

# tests/ut and tests/st hold nothing but test modules, and a relative import there can name nothing else.
TEST_IMPORT = re.compile(r"(?:from|import) tests\.(?:ut|st)\b|^\s*from \.", re.M)


@pytest.mark.parametrize("folder", ["tests", "benchmarks", "simulator"])
def test_nothing_imports_a_test_module(folder):
    files = list((ROOT / folder).rglob("*.py"))
    importers = [str(file) for file in files if TEST_IMPORT.search(file.read_text())]
    assert files and not importers, "move what they share to tests/support"
