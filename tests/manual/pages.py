"""The manual's pages and their code blocks."""

import re

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def block(page, language, containing):
    (found,) = [text for text in blocks(page, language) if containing in text]
    return found
