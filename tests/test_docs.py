"""The docs' links lead somewhere, and no option goes without a mention."""

import re
from pathlib import Path

import pytest

from support.jobs import run

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def options(*command):
    """Those in the help of a command and of all its subcommands."""
    head, _, rest = run(*command, "--help").stdout.partition("\nOptions:\n")
    found = set(re.findall(r"(?:^  |(?<=^  -\w, ))(--?[\w-]+)", rest, re.MULTILINE))
    listing = re.search(r"^( *)Commands:\n((?:\1  .*\n)+)", head + rest, re.MULTILINE)
    if listing and command != ("run",):  # `run` repeats the top level's help
        for name in re.findall(rf"^{listing[1]}  (\S+)", listing[2], re.MULTILINE):
            found |= options(*command, name)
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file} has no #{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {file for file, _ in links(index)} >= set(PAGES) - {index, ROOT / "README.md"}


def test_every_option_in_the_help_is_named_in_the_docs():
    offered = options()
    assert {"--nproc", "-m", "--module", "--watch", "--html", "--listen"} <= offered
    named = set(re.findall(r"(?<![\w-])--?[\w-]+", "\n".join(page.read_text() for page in PAGES)))
    assert offered - named == set()
