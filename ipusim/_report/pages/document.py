"""The frame of a page, and its tables."""

import html
import importlib.resources
import json
import string
from collections.abc import Iterable, Sequence
from typing import Any

from ipusim._report.units import printable


class Markup(str):
    """HTML that is safe as it stands. Any other value is text."""


def escaped(value: object) -> Markup:
    return value if isinstance(value, Markup) else Markup(html.escape(printable(str(value))))


def filled(template: str, **values: object) -> Markup:
    return Markup(string.Template(template).substitute({k: escaped(v) for k, v in values.items()}))


def joined(parts: Iterable[object]) -> Markup:
    return Markup("".join(map(escaped, parts)))


def asset(name: str) -> Markup:
    return Markup(importlib.resources.files(__package__).joinpath(name).read_text("utf-8"))


def page(title: str, body: Markup, data: dict[str, Any], scripts: Sequence[str] = ()) -> str:
    """`data` goes to the scripts. Its "charts" are drawn in the elements that they name."""
    return filled(
        asset("document.html"),
        title=title,
        style=asset("style.css"),
        body=body,
        data=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
        scripts=joined(map(asset, ("document.js", "charts.js", *scripts))),
    )


def in_frame(page: str) -> str:
    """For a notebook."""
    frame = 'title="ipusim profile" sandbox="allow-scripts" width="100%" height="760"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def section(name: str, heading: str, *content: object) -> Markup:
    template = '<section id="$name"><h2>$heading</h2>$content</section>'
    return filled(template, name=name, heading=heading, content=joined(content))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> Markup:
    """`align` has a "<" or a ">" for each column."""

    def row(cells: Sequence[object], tag: str) -> str:
        kinds = ("number" if side == ">" else "text" for side in align)
        pairs = zip(kinds, map(escaped, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{cell}</{tag}>' for k, cell in pairs) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows)
    return Markup(f'<div class="scroll"><table>{row(header, "th")}{body}</table></div>')


def meter(share: float, label: str, is_over: bool = False) -> Markup:
    template = '<span class="meter $state"><i style="width:$width"></i><span>$label</span></span>'
    width = f"{min(1.0, share):.1%}"
    return filled(template, state="over" if is_over else "", width=width, label=label)
