"""The manual agrees with the code: its links, its commands and its list of settings."""

import re
import runpy
import shlex

import pytest

from harness import ROOT
from localsgd.cli import make_app
from localsgd_common.settings import parse_settings
from manual.pages import PAGES, blocks


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"
        assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_settings_reference_is_current():
    reference = runpy.run_path(ROOT / "scripts" / "settings_reference.py")["reference"]
    assert (ROOT / "docs" / "settings.md").read_text() == reference(), "run `make docs`"


def commands():
    for page in PAGES:
        for text in blocks(page, "sh"):
            pattern = r"(?:^|\s)localsgd ([a-z][^#&|>\n]*)"
            yield from re.findall(pattern, text.replace("\\\n", " "), re.M)


@pytest.mark.parametrize("command", sorted(set(map(str.strip, commands()))))
def test_each_command_is_one_that_the_program_takes(command):
    words = shlex.split(command)
    function, arguments, _ = make_app(words[0]).parse_args(words, exit_on_error=False)
    assert function.__name__ == words[0]
    if words[0] == "server":
        flags = {k: v for k, v in arguments.kwargs.items() if k not in ("dir", "stay", "json_logs")}
        parse_settings(flags)
