"""The troubleshooting page quotes messages that the code can still give."""

import ast
import re

import pytest

from tests.harness import ROOT


@pytest.mark.quick
def test_every_quoted_message_is_in_the_source():
    texts = [
        node.value
        for path in (ROOT / "hvdp").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message .*\n(?:\|.*\n)+", page, re.MULTILINE)
    cells = [row.split(" | ")[0] for table in tables for row in table.splitlines()[2:]]
    quotes = [quote for cell in cells for quote in re.findall("`(.+?)`", cell)]
    pieces = [piece.strip() for quote in quotes for piece in quote.split("...")]
    assert len(quotes) >= len(cells) > 40
    assert [piece for piece in pieces if not any(piece in text for text in texts)] == []
