"""Writes self-contained HTML pages of Plotly figures and tables. All text is escaped here."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

import plotly.io
import plotly.offline

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2733; max-width: 1100px; margin: 2em auto;
       padding: 0 1em }
h2 { margin: 1.8em 0 .2em } p { color: #4c5866; margin: .3em 0 .8em }
h1, p, li { overflow-wrap: anywhere }
ul { font-size: 17px; padding-left: 1.2em } li { margin: .3em 0 }
table { border-collapse: collapse; margin-bottom: 1em } .table { overflow-x: auto }
th, td { padding: .25em .6em; border-bottom: 1px solid #dde2e8; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere;
                                 min-width: min(21em, 35vw) }
.row { display: grid; grid-template-columns: repeat(auto-fill, minmax(var(--width), 1fr)); gap: 1em;
       align-items: start }
"""
_MAX_LABEL_LENGTH = 35
# The page can run its inline scripts, and cannot fetch anything.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)


def escape_text(text: str) -> str:
    """Escapes text for a figure, in which Plotly would interpret HTML tags."""
    return html.escape(text, quote=False)


def elide_middle(text: str, max_length: int) -> str:
    """Shortens text to `max_length`, but keeps both ends: names often differ only at one."""
    if len(text) <= max_length:
        return text
    half = (max_length - 1) // 2
    return f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"


def format_figure_label(text: str) -> str:
    """Returns text that is elided and escaped for a figure's title or ticks."""
    return escape_text(elide_middle(text, _MAX_LABEL_LENGTH))


def render_figure(
    title: str, traces: list[dict[str, Any]], height: int = 340, **layout: Any
) -> str:
    """Returns a figure's HTML. Text inside `traces` must have passed through `escape_text`."""
    layout = {
        "title": {"text": format_figure_label(title), "font": {"size": 15}},
        "margin": {"l": 55, "r": 15, "t": 40, "b": 45},
        "height": height,
        "legend": {"x": 1, "xanchor": "right", "y": 1},
    } | layout
    return plotly.io.to_html(
        {"data": traces, "layout": layout},
        config={"displayModeBar": False},
        include_plotlyjs=False,
        full_html=False,
        validate=False,
        default_height=f"{height}px",
    )


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table's HTML."""

    def render_row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(render_row("td", row) for row in rows)
    return f'<div class="table"><table>{render_row("th", header)}{body}</table></div>'


def render_list(items: Iterable[str]) -> str:
    """Returns a bulleted list's HTML."""
    return "<ul>" + "".join(f"<li>{html.escape(item)}</li>" for item in items) + "</ul>"


def render_section(title: str, note: str, *parts: str, width: int = 480) -> str:
    """Returns a heading, a note and a grid of `parts`, each at least `width` pixels wide."""
    if not parts:
        return ""
    heading = f"<h2>{html.escape(title)}</h2><p>{html.escape(note)}</p>"
    row = f'<div class="row" style="--width: min({width}px, 100%)">{"".join(parts)}</div>'
    return heading + row


def render_page(title: str, summary: str, sections: Iterable[str]) -> bytes:
    """Returns a complete HTML document."""
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width">'
        f"<style>{_STYLE}</style><script>{plotly.offline.get_plotlyjs()}</script>"
        f"<h1>{html.escape(title)}</h1><p>{html.escape(summary)}</p>{''.join(sections)}</html>"
    ).encode()
