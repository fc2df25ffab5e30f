"""Builds HTML and SVG as element trees, so that whatever the user named stays text."""

from xml.etree.ElementTree import Element


def element(tag: str, *children: Element | str, **attributes: object) -> Element:
    """Underscores in an attribute's name stand for hyphens, and a trailing one for nothing."""
    made = Element(tag)
    for name, value in attributes.items():
        text = f"{round(value, 1):g}" if isinstance(value, float) else str(value)
        made.set(name.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            made.append(child)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + child
        else:
            made.text = (made.text or "") + child
    return made
