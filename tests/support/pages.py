"""The manual's pages, and the examples in them."""

import re
import shlex
import textwrap

from tests.support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


def blocks(page, *languages):
    """The fenced blocks in these languages, in order, each as its language and its text."""
    found = FENCE.findall(page.read_text())
    return [(language, textwrap.dedent(text)) for language, text in found if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text())


def file_name(block):
    """A block that starts with a comment such as `# orders.yaml` is a file to save."""
    named = re.match(r"# (\w+\.(?:py|yaml))\n", block)
    return named and named[1]


def commands(block):
    lines = block.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
