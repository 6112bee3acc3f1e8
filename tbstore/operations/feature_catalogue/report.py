"""The report's section on features."""

from itertools import groupby

from tbstore.db.connection import Connection
from tbstore.db.queries.settings import read_settings
from tbstore.operations.feature_catalogue.distributions import MIN_USERS_PER_VALUE
from tbstore.operations.feature_catalogue.entries import (
    NUMBER_FIELDS,
    FeatureSummary,
    format_definition,
    format_number,
    format_sample_note,
    format_share,
    format_top_values,
)
from tbstore.operations.feature_catalogue.summaries import summarize_features
from tbstore.reports.charts import Section, Table
from tbstore.utils.progress import format_count


def build_feature_section(connection: Connection) -> Section:
    summaries = summarize_features(connection)
    day = read_settings(connection).published_day
    notes = [
        f"The distributions are as of {day}." if day else "No day is published yet. Run `tbstore refresh`.",
        f"A text value is shown only if at least {MIN_USERS_PER_VALUE} users have it.",
        format_sample_note(summaries),
    ]
    parts: list[str | Table] = [" ".join(notes)]
    for _, group in groupby(summaries, key=lambda summary: summary.view):
        features = list(group)
        is_unused = day is not None and features[0].kind == "built-in" and features[0].count == 0
        if not is_unused:  # Such as the categories of a store with no catalogue.
            parts.append(_build_view_table(features))
    return Section("Features", parts)


def _build_view_table(features: list[FeatureSummary]) -> Table:
    first = features[0]
    kind = f"version {first.version}" if first.version else "built-in" if first.kind == "built-in" else "loaded"
    title = f"{first.view} ({kind}): {format_count(first.count, 'row')} by {', '.join(first.entities)}"
    rows = [
        [
            feature.column,
            ": ".join(filter(None, [feature.description, format_definition(feature.definition)])),
            ", ".join(feature.users),
            format_top_values(feature),
            format_share(feature.null_share),
            *(format_number(getattr(feature, name)) for name in NUMBER_FIELDS),
        ]
        for feature in features
    ]
    columns = ["Feature", "Definition", "Users", "Top values", "Null", "Min", "25%", "Median", "75%", "Max", "Mean"]
    indices = [index for index in range(len(columns)) if any(row[index] for row in rows)]
    return Table(
        [columns[index] for index in indices],
        [[row[index] for index in indices] for row in rows],
        title,
        text_columns=sum(index < columns.index("Null") for index in indices),
    )
