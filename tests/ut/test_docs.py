"""The pages that show the code stay true to it."""

import re
import textwrap

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").rglob("*.md")]
PACKAGE = ROOT / "mindspeed_rl_port"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_every_source_file_that_a_page_names_exists():
    named = {path for page in PAGES for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    homes = (ROOT, PACKAGE, PACKAGE / "config")
    assert named and not {path for path in named if not any((home / path).exists() for home in homes)}


def test_the_architecture_page_shows_the_real_loop_and_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    loop = re.search(r"(?s)```python\n(.*?)```", page)[1]
    assert textwrap.indent(loop, " " * 8) in (PACKAGE / "loops/on_policy.py").read_text()
    layers = re.search(r"(?s)```text\n(.*?)```", page)[1]
    assert set(re.findall(r"(\w+)/", layers)) == {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
