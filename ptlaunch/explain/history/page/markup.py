"""Builds the page as a tree, in which a string is only ever text. So nothing from a job can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from ptlaunch.model.phrases import printable

Child = Element | str | None
_LONGEST_TEXT = 4000


def tag(name: str, *children: Child, css: str = "", **attributes: object) -> Element:
    """`css` is the class. A child that is None is left out."""
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    if css:
        element.set("class", css)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child, _LONGEST_TEXT)
        elif child:
            element.text = (element.text or "") + printable(child, _LONGEST_TEXT)
    return element


def table(heads: Sequence[str], rows: Iterable[Sequence[Child]]) -> Element:
    """On a narrow screen each row is a block, in which a cell has its head before it."""
    head = tag("thead", tag("tr", *(tag("th", text, scope="col") for text in heads)))
    body = tag("tbody")
    for row in rows:
        body.append(tag("tr", *(tag("td", cell, data_head=text) for text, cell in zip(heads, row, strict=True))))
    return tag("div", tag("table", head, body), css="wide")


def notes(texts: Sequence[str]) -> Element | None:
    return tag("ul", *(tag("li", text) for text in texts), css="notes") if texts else None


def percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}%"
