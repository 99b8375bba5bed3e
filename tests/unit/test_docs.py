import re

from tests import reference
from tests.lab.processes import ROOT


def test_the_reference_pages_are_current():
    for path, text in reference.pages():
        assert path.read_text() == text, "run `make docs`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page.parent / path if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken = [(path, anchor) for path, anchor in links if not path.exists() or (anchor and anchor not in anchors(path))]
    assert links and broken == []


def test_every_file_of_the_source_that_the_architecture_names_exists():
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/architecture.md").read_text())
    known = [f"{path.as_posix()}/" for path in (ROOT / "ptlaunch", *(ROOT / "ptlaunch").rglob("*"))]
    assert named and [name for name in named if not any(path.endswith(f"/{name.rstrip('/')}/") for path in known)] == []
