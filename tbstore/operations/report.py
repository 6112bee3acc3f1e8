"""Assembles the HTML report from the sections for campaigns, the study, keywords and features."""

from pathlib import Path

from tbstore.db.connection import Connection
from tbstore.errors import TbstoreError
from tbstore.features.status import read_status
from tbstore.keywords.report import build_keyword_sections
from tbstore.operations.feature_catalogue.report import build_feature_section
from tbstore.reports.page import render_page
from tbstore.targeting.reports.campaigns import build_campaign_sections, build_highlights, read_trained_campaigns
from tbstore.targeting.reports.study import build_study_sections
from tbstore.utils.progress import format_count


def write_report(connection: Connection, path: Path, title: str) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise TbstoreError(f"The report's path must end in .html; got {path}.")
    status = read_status(connection)
    if not status["events"]:
        raise TbstoreError("There is nothing to report yet. Run `tbstore load` first.")
    campaigns = read_trained_campaigns(connection)
    sections = [
        *build_campaign_sections(connection, campaigns),
        *build_study_sections(connection),
        *build_keyword_sections(connection),
        build_feature_section(connection),
    ]
    subtitle = (
        f"From {format_count(status['events'], 'event')} of {format_count(status['users'], 'user')}, "
        f"{status['first_day']} to {status['last_day']}."
    )
    path.write_text(render_page(title, subtitle, build_highlights(campaigns), sections), "utf-8")
    return path
