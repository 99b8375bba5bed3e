"""Writes the two pages that are made from the source: `make docs`."""

from ptlaunch.cli.parsing import help_text
from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.model.settings import GROUPS, OPTIONS, spelling
from tests.lab.processes import ROOT

MARKER = "<!-- `make docs` writes everything below this line. -->\n"


def options():
    for title, names in GROUPS.items():
        yield f"\n## {title}\n\n| Option | Meaning |\n|---|---|\n"
        for name in names:
            option = OPTIONS[name]
            usage = ", ".join(filter(None, (option.short, f"{spelling(name)} {option.metavar or ''}".strip())))
            yield "| `{}` | {} |\n".format(usage.replace("|", r"\|"), help_text(name))


def findings():
    for stage in dict.fromkeys(page.stage for page in PAGES.values()):
        yield f"\n## {stage}\n"
        for page in (page for page in PAGES.values() if page.stage == stage):
            yield f"\n### {page.code}\n\n{page.meaning}\n\n{page.remedy}\n\nExit code: {page.exit_code}.\n"


def pages():
    for name, part in (("options", options), ("findings", findings)):
        path = ROOT / f"docs/{name}.md"
        yield path, path.read_text().partition(MARKER)[0] + MARKER + "".join(part())


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
