import re

import pytest

from docs import generate
from harness import ROOT


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_settings_page_is_what_the_declarations_give():
    assert generate.PAGE.read_text() == generate.page(), "Run `make docs`."
    assert all(
        f"`{each['key']}`" in generate.page() for each in (*generate.DECLARATIONS, *generate.SERVER_DECLARATIONS)
    )


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda each: each.name)
def test_a_page_is_in_the_readme_and_its_links_lead_somewhere(page):
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in (ROOT / "README.md").read_text()
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
