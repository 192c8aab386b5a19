"""The tutorial works, the reference is current, and no link of the manual is broken."""

import re

import pytest

from scripts import reference
from tests.support import tutorial
from tests.support.docs import ROOT

PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


@pytest.mark.new_interpreters
async def test_the_tutorial(app):
    await tutorial.follow(app)


def test_the_reference_is_what_the_docstrings_say():
    assert reference.PAGE.read_text() == reference.text(), "run `make reference`"


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub("```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_each_test_that_holds_a_guarantee_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/guarantees.md").read_text())
    assert len(named) > 30
    shared = {path.name for path in (ROOT / "tests/shared").rglob("*.py")}
    assert [n for n in named if n not in shared and not (ROOT / n).exists()] == []
