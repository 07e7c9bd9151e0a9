"""The report: one HTML file that needs no other."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

from .plots import plots


def render(results: dict[str, Any]) -> str:
    template = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    figures = [(title, reading, _data_url(figure)) for title, reading, figure in plots(results)]
    return jinja2.Environment(autoescape=True).from_string(template).render(results=results, figures=figures)


def _data_url(figure: Any) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
