"""Building HTML in which text stays text: whatever is not itself an element is escaped."""

from html import escape


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, /, *children: str | None, **attributes: object) -> Html:
    """An element. A child that is None is left out, and `class_` stands for the attribute `class`."""
    pairs = ""
    for key, value in attributes.items():
        pairs += f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
    if name in ("img", "meta"):  # these have no end tag
        return Html(f"<{name}{pairs}>")
    inner = "".join([child if isinstance(child, Html) else escape(child) for child in children if child is not None])
    return Html(f"<{name}{pairs}>{inner}</{name}>")
