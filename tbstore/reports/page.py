"""Renders sections as one HTML file that needs no script, font or network."""

from collections.abc import Sequence

import jinja2

from tbstore.reports.axes import build_bar_axis, build_line_axes
from tbstore.reports.charts import Section


def render_page(title: str, subtitle: str, highlights: dict[str, str], sections: Sequence[Section]) -> str:
    """Return the HTML. `highlights` maps a label to a formatted value, and is shown in the header."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tbstore.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        build_line_axes=build_line_axes,
        build_bar_axis=build_bar_axis,
        zip=zip,
        get_type_name=lambda part: type(part).__name__,
    )
    template = environment.get_template("page.html")
    return template.render(title=title, subtitle=subtitle, highlights=highlights, sections=sections)
