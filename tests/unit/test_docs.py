import re

from tests import reference
from tests.lab.processes import ROOT


def test_the_reference_pages_are_current():
    for path, text in reference.pages():
        assert path.read_text() == text, "run `make docs`"


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
