"""The examples on the manual's pages."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    """Each Python block, and each command of each shell block, with its language."""
    text = (DOCS / f"{page}.md").read_text()
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            yield language, code
        elif language == "sh":
            yield from ((language, line) for line in code.replace("\\\n", "").splitlines() if line)
