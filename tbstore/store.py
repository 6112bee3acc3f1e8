"""The Python interface. Each method delegates, and imports the heavy libraries that it needs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from psycopg.abc import Params

from tbstore.db.connection import Connection, get_embedded_server, redact_password
from tbstore.db.database import Database
from tbstore.db.queries.settings import Settings
from tbstore.db.results import QueryResult, fetch_frame, fetch_result
from tbstore.events import watermarks
from tbstore.events.options import DEFAULT_SOURCE, AttributeSpecs, build_load_options, build_write_policy
from tbstore.events.summaries import LoadSummary, PushSummary
from tbstore.features.refresh import update_settings
from tbstore.features.status import read_status
from tbstore.keywords import api as keywords
from tbstore.keywords.defaults import (
    CUTOFFS,
    EVALUATION_CACHE_SIZES,
    EVALUATION_INCREMENT,
    EVALUATION_SIZES,
    EVALUATION_USER_COUNT,
    LEARNERS,
    PROFILE_SIZE,
)
from tbstore.operations import health, privacy, retention, roles
from tbstore.targeting import api as targeting
from tbstore.targeting.campaigns.definition import DEFAULT_WINDOW_DAYS, Campaign
from tbstore.targeting.options import AudienceOptions, TrainOptions, TrainResult
from tbstore.utils.days import Day, parse_day
from tbstore.utils.progress import format_count, log

if TYPE_CHECKING:
    import pandas as pd

    from tbstore.events.readers.files import Paths
    from tbstore.events.readers.frames import Frame
    from tbstore.features.attributes.options import UserLoadSummary
    from tbstore.features.catalogue import CatalogueSummary
    from tbstore.features.declared.apply import Definitions
    from tbstore.features.declared.changes import ViewChange
    from tbstore.keywords.client import ProfileClient
    from tbstore.keywords.settings import EventTypes
    from tbstore.operations.feature_catalogue.entries import FeatureSummary
    from tbstore.operations.verify import Verification
    from tbstore.targeting.audiences.audience import Audience
    from tbstore.targeting.audiences.lift import Lift
    from tbstore.targeting.models.explanation import Explanation
    from tbstore.targeting.study.runner import Finding

FilePath = str | os.PathLike[str]
Names = str | Sequence[str]
UserIds = str | int | Iterable[str | int]


class Store:
    """One store, with a method for each command. It holds no connection, so threads can share it.

    Args:
        db: A postgresql:// URL, or the directory of an embedded server. Default: TBSTORE_DB, or else ./.tbstore.
            The store is created on first use.
    """

    def __init__(self, db: FilePath | None = None) -> None:
        self.database = Database(db)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"Store({redact_password(self.location)!r})"

    # Connections and SQL

    @property
    def url(self) -> str:
        """The connection URL, for psql and other clients. Reading it starts a stopped embedded server."""
        return self.database.url

    @property
    def location(self) -> str:
        """The URL or the directory, as `connect` takes it."""
        return self.database.location

    def get_client_url(self, tcp_port: int | None = None) -> str:
        """Return the connection URL without its password.

        Args:
            tcp_port: Make the embedded server listen on this loopback port too. 0 turns that off.
        """
        return redact_password(self.url) if tcp_port is None else get_embedded_server(self.location).start(tcp_port)

    def open_connection(self) -> AbstractContextManager[Connection]:
        """Open a psycopg connection in autocommit mode, for use in a `with` statement."""
        return self.database.open_user_connection()

    def sql(self, query: str, params: Params | None = None) -> pd.DataFrame:
        """Run SQL, and return the last statement's rows as a DataFrame.

        `numeric` becomes float64, days and times become datetime64, and an integer column with nulls becomes Int64.

        Args:
            query: One statement, or without `params` several.
            params: Values for psycopg's `%s` or `%(name)s` placeholders.
        """
        with self.open_connection() as connection:
            return fetch_frame(connection, query, params)

    def fetch_rows(self, query: str, params: Params | None = None) -> QueryResult:
        """Run SQL, and return the last statement's `columns` and `values`, with exact `Decimal` and `date` objects.

        Args:
            query: One statement, or without `params` several.
            params: Values for psycopg's `%s` or `%(name)s` placeholders.
        """
        with self.open_connection() as connection:
            return fetch_result(connection, query, params)

    def stop(self) -> bool:
        """Stop the embedded server. Return False if none is running."""
        server = self.database.embedded_server
        return server is not None and server.stop()

    def distribute(self) -> None:
        """Shard the store by user over the workers of its Citus cluster."""
        self.database.distribute_tables()

    # Events

    def load(
        self,
        events: Paths | Frame | None = None,
        *,
        table: str | None = None,
        query: str | None = None,
        preset: str | None = None,
        user: str | None = None,
        time: str | None = None,
        item: str | None = None,
        event: str | None = None,
        event_type: str | None = None,
        count: str | None = None,
        value: str | None = None,
        event_id: str | None = None,
        property: AttributeSpecs = (),
        properties: AttributeSpecs = (),
        measure: AttributeSpecs = (),
        measures: AttributeSpecs = (),
        keep_events: bool = False,
        where: str | None = None,
        source: str = DEFAULT_SOURCE,
        source_timezone: str | None = None,
        time_format: str | None = None,
        date_order: Literal["dmy", "mdy", "ymd"] | None = None,
        year: int | None = None,
        since: Day | None = None,
        decimal: Literal["point", "comma"] | None = None,
        currency: str | None = None,
        placeholder_ids: str | Sequence[str | int] | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        columns: str | Sequence[str] | None = None,
        unnest: str | None = None,
        add: bool = False,
        replace: bool = False,
        force: bool = False,
        dry_run: bool = False,
        bad_rows: FilePath | None = None,
    ) -> LoadSummary:
        """Load events in one transaction.

        A column is a name or a DuckDB SQL expression. Columns with usual names are found without their parameter.

        Args:
            events: Paths, directories or glob patterns, or a pandas, Polars or Arrow table.
            table: A table of the store's database, instead of `events`.
            query: A query on the store's database, instead of `events`.
            preset: The columns of a well-known export: "ga4", "ga4-names", "segment", "shopify" or "snowplow".
            user: The column of user ids.
            time: The column of times or days.
            item: The column of items. "NULL" for none.
            event: The column of event types.
            event_type: One event type for all rows.
            count: The column that says how many events a row stands for.
            value: The column of values, such as revenue.
            event_id: The column of event ids. An id counts once for each user, event type and item.
            property: One text property to store, as "NAME=COLUMN".
            properties: Several, as a list of those or a mapping from names to columns.
            measure: One further number to store, as "NAME=COLUMN".
            measures: Several, as a list of those or a mapping from names to columns.
            keep_events: Store each event's time.
            where: Load only the rows that meet this condition.
            source: Where the events come from. Sources add up.
            source_timezone: The zone of times that have none. Default: that in the column's name, or the store's.
            time_format: A strptime format, such as "%d/%m/%Y %H:%M".
            date_order: How to read a date such as 01/02/24.
            year: The year of dates that have none.
            since: Skip earlier days.
            decimal: How to read a number such as 1,500.
            currency: The column of each value's currency. A load of several currencies fails. "NULL" for no check.
            placeholder_ids: User ids that mean "no user", such as "0,-1". "none" if such ids are real users.
            encoding: The files' text encoding, such as "cp1251". UTF-8, UTF-16 and Windows-1252 are detected.
            sheet: The sheet of a workbook, or "*" for all.
            columns: The column names, as a list or separated by commas, for a CSV file with no header.
            unnest: A list, such as "items" or "properties.products". Each element is an event.
            add: Keep what the source has for these days, and add the rest.
            replace: Let the input correct the events that it overlaps.
            force: Confirm an `add` or `replace` that the load refused.
            dry_run: Return the summary, and change nothing.
            bad_rows: Append invalid rows to this CSV file, and load the rest.
        """
        from tbstore.events.load import load_events
        from tbstore.events.readers.inputs import Input

        policy = build_write_policy(add=add, replace=replace, force=force, dry_run=dry_run, bad_rows=bad_rows)
        options = build_load_options(
            preset=preset, user=user, time=time, item=item, event=event, event_type=event_type, count=count,
            value=value, event_id=event_id, property=property, properties=properties, measure=measure,
            measures=measures, keep_events=keep_events, where=where, source=source, source_timezone=source_timezone,
            time_format=time_format, date_order=date_order, year=year, since=since and parse_day(since).isoformat(),
            decimal=decimal, encoding=encoding, sheet=sheet, columns=columns, unnest=unnest, currency=currency,
            placeholder_ids=placeholder_ids,
        )  # fmt: skip
        with self.database.open_connection() as connection:
            return load_events(connection, Input(events, table, query), options, policy)

    def push(
        self,
        events: Frame | Iterable[Mapping[str, Any]],
        *,
        properties: Names = (),
        measures: Names = (),
        bad_rows: bool | FilePath = False,
    ) -> PushSummary:
        """Store events durably. Real-time views include them at once, and other features after a later refresh.

        Args:
            events: A pandas, Polars or Arrow table, or dictionaries, with user_id and event_type, and optionally
                event_timestamp (by default, now), item, value and event_id. At most 1,000,000 events and 256 MiB.
            properties: Further columns to store as text, unless the store has them already.
            measures: Further columns to store as numbers, unless the store has them already.
            bad_rows: Push the valid rows and return the others in the summary. A path also appends them to that
                CSV file.
        """
        from tbstore.events.pushes import push_events

        attributes = build_load_options(properties=properties, measures=measures)
        bad_row_target = bad_rows if isinstance(bad_rows, bool) else Path(bad_rows)
        return push_events(self.database.location, events, attributes, bad_row_target)

    def unload(self, load_id: int) -> int:
        """Remove what one load added and restore what it replaced. Return the number of events removed.

        Args:
            load_id: The load's id in tb.loads.
        """
        from tbstore.events.ledger import unload_events

        with self.database.open_connection() as connection:
            summary = unload_events(connection, load_id)
        if summary.restored_events:
            log.info("Restored %s from other loads.", format_count(summary.restored_events, "event"))
        return summary.removed_events

    def complete(self, day: Day, *, source: str | None = None) -> None:
        """Advance a watermark: declare that all events up to and including a day are loaded.

        Args:
            day: A day that has ended.
            source: Default: every source.
        """
        with self.database.open_connection() as connection:
            watermarks.declare_complete(connection, parse_day(day), source)

    def set_scheduled(self, source: str, scheduled: bool = True) -> None:
        """Set whether a refresh waits for a source.

        Args:
            source: The source's name.
            scheduled: False for a source that has ended.
        """
        with self.database.open_connection() as connection:
            watermarks.set_scheduled(connection, source, scheduled)

    # Features

    def init(
        self,
        *,
        timezone: str | None = None,
        decay: float | None = None,
        period_days: int | None = None,
        history_days: int | None = None,
        keep_days: int | None = None,
    ) -> Settings:
        """Change the settings that are passed, and return all of them.

        Args:
            timezone: Where days begin and end. The first load fixes it. A new store has "UTC".
            decay: The factor by which a day weighs more than the day before it. A new store has 1.1.
            period_days: The period that the interest-change features compare. A new store has 28.
            history_days: The length of the feature window. A new store has 56.
            keep_days: Retention: `prune` drops older months. A new store has 0, which keeps all.
        """
        with self.database.open_connection() as connection:
            return update_settings(connection, timezone, decay, period_days, history_days, keep_days)

    def load_items(
        self,
        path: FilePath,
        *,
        item: str | None = None,
        name: str | None = None,
        categories: Names = (),
        separator: str = ">",
        parent: str | None = None,
        replace: bool = False,
        encoding: str | None = None,
    ) -> CatalogueSummary:
        """Load item names and categories, or a category tree.

        Args:
            path: A CSV, Parquet, JSON Lines or Excel file.
            item: The column of item ids, or of tree node ids.
            name: The column of names.
            categories: The columns of category levels, top first.
            separator: What separates the levels within one column.
            parent: The column of parent ids, which makes the file a tree.
            replace: Delete the items, or the tree, loaded before.
            encoding: As in `load`.
        """
        from tbstore.features.catalogue import load_catalogue

        levels = [categories] if isinstance(categories, str) else categories
        with self.database.open_connection() as connection:
            return load_catalogue(
                connection, path, item=item, name=name, categories=levels, separator=separator, parent=parent,
                replace=replace, encoding=encoding,
            )  # fmt: skip

    def load_users(
        self,
        users: Paths | Frame,
        *,
        user: str | None = None,
        valid_from: str | None = None,
        attributes: AttributeSpecs | None = None,
        types: AttributeSpecs | None = None,
        date_order: str | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
    ) -> UserLoadSummary:
        """Load user attributes, and keep their history. An empty value removes the user's value.

        Args:
            users: A file, several files with the same columns, or a DataFrame.
            user: The column of user ids.
            valid_from: The column of days or times from which each row is valid. Default: from the load.
            attributes: The columns to load, or a mapping from attribute names to columns. Default: all others.
            types: A mapping from attribute names to "text", "float8", "boolean" or "date". Default: inferred.
            date_order: As in `load`.
            decimal: As in `load`.
            encoding: As in `load`.
            sheet: As in `load`.
        """
        from tbstore.features.attributes.load import load_attributes
        from tbstore.features.attributes.options import AttributeOptions, parse_assignments

        parsing = build_load_options(
            user=user, time=valid_from, date_order=date_order, decimal=decimal, encoding=encoding, sheet=sheet
        )
        options = AttributeOptions(parsing, parse_assignments(attributes), parse_assignments(types))
        with self.database.open_connection() as connection:
            return load_attributes(connection, users, options)

    def unload_users(self, load_id: int) -> int:
        """Undo one load of user attributes. Return the number of users whose history changed.

        Args:
            load_id: Its id in tb.user_attribute_loads.
        """
        from tbstore.features.attributes.load import unload_attributes

        with self.database.open_connection() as connection:
            return unload_attributes(connection, load_id)

    def drop_user_attribute(self, name: str) -> None:
        """Delete a user attribute with all its history. It fails while a view uses the attribute.

        Args:
            name: Its name in tb.user_attribute_types.
        """
        from tbstore.features.attributes.load import drop_attribute

        with self.database.open_connection() as connection:
            drop_attribute(connection, name)

    def apply_definitions(
        self, definitions: Definitions, *, dry_run: bool = False, force: bool = False
    ) -> list[ViewChange]:
        """Create or change declared feature views, in one transaction. Return what happens to each view.

        Args:
            definitions: A TOML file, or one or more `ViewDefinition` objects. A view that the same file declared
                before and no longer has is dropped. Other views stay.
            dry_run: Check the definitions, and change nothing.
            force: Accept an event type that has no events yet, and a change to a column that a model or an SQL view
                reads.
        """
        from tbstore.features.declared import apply

        views, origin = apply.read_definitions(definitions)
        with self.database.open_connection() as connection:
            return apply.apply_definitions(connection, views, origin, dry_run=dry_run, force=force)

    def drop_views(self, names: Names, *, force: bool = False) -> list[ViewChange]:
        """Drop declared feature views. Their versions stay in tb.feature_definitions.

        Args:
            names: One view's name, or several.
            force: Drop a view although a model reads it.
        """
        from tbstore.features.declared.apply import apply_definitions

        with self.database.open_connection() as connection:
            return apply_definitions(
                connection, [], None, drop=[names] if isinstance(names, str) else names, force=force
            )

    def list_features(self) -> list[FeatureSummary]:
        """Return the definition, users and distribution of each declared feature, attribute and built-in feature."""
        from tbstore.operations.feature_catalogue.summaries import summarize_features

        with self.database.open_connection() as connection:
            return summarize_features(connection)

    def describe_features(self, name: str) -> list[FeatureSummary]:
        """Return the entries of `list_features` for one view or feature.

        Args:
            name: A view, "view:column" or "view.column", or a column or feature that only one view has.
        """
        from tbstore.operations.feature_catalogue.summaries import summarize_features

        with self.database.open_connection() as connection:
            return summarize_features(connection, name)

    def refresh(self, as_of: Day | None = None, *, score: bool = True) -> date | None:
        """Publish a day's features and scores atomically. Return the day, or None if the store is empty.

        Args:
            as_of: Default: the day after the last complete one.
            score: False leaves the campaigns' scores as they are.
        """
        day = None if as_of is None else parse_day(as_of)
        return targeting.refresh_features_and_scores(self.database, day, score=score)

    def status(self) -> dict[str, Any]:
        """Return the published day, its age, the settings, and what waits for a refresh."""
        with self.database.open_connection() as connection:
            return read_status(connection)

    def feast_init(self, directory: FilePath) -> Path:
        """Write a Feast repo for this store and apply it. Return its path.

        Args:
            directory: Where to write the repo.
        """
        from tbstore.serving.repo import init_repo

        return init_repo(self.location, Path(directory))

    # Campaigns, models and audiences

    def add_campaign(
        self,
        name: str,
        *,
        event_type: str,
        items: Names = (),
        category: str | None = None,
        window_days: int = DEFAULT_WINDOW_DAYS,
        exposure_type: str | None = None,
        exposure_items: Names = (),
        replace: bool = False,
    ) -> Campaign:
        """Define a conversion to predict.

        Args:
            name: The campaign's name.
            event_type: The event type that is a conversion.
            items: The items that convert. Default: any item.
            category: The category whose items convert, instead of `items`.
            window_days: How many days to look ahead.
            exposure_type: Learn only from users who had this event.
            exposure_items: The items of that event. Default: any item.
            replace: Redefine a campaign that exists.
        """
        return targeting.add_campaign(
            self.database, name, event_type=event_type, items=items, category=category, window_days=window_days,
            exposure_type=exposure_type, exposure_items=exposure_items, replace=replace,
        )  # fmt: skip

    def add_campaigns(
        self,
        *,
        file: FilePath | None = None,
        top_items: int | None = None,
        category: str | None = None,
        level: int | None = None,
        event_type: str | None = None,
        window_days: int = DEFAULT_WINDOW_DAYS,
        exposure_type: str | None = None,
        exposure_items: Names = (),
        replace: bool = False,
    ) -> list[Campaign]:
        """Define campaigns in bulk: all of them or none.

        Args:
            file: A table with the column name, and any of event_type, item, category, window, exposure and
                exposure_item. Empty cells take the parameters below.
            top_items: One campaign for each of this many items with the most converting users.
            category: One campaign for each item of this category, or for its `top_items`.
            level: One campaign for each category of this level. 1 is the top.
            event_type: The event type that is a conversion.
            window_days: How many days to look ahead.
            exposure_type: Learn only from users who had this event.
            exposure_items: The items of that event. Default: any item.
            replace: Redefine campaigns that exist.
        """
        return targeting.add_campaigns(
            self.database, file=file, top_items=top_items, category=category, level=level, event_type=event_type,
            window_days=window_days, exposure_type=exposure_type, exposure_items=exposure_items, replace=replace,
        )  # fmt: skip

    def remove_campaigns(self, names: Names) -> None:
        """Remove campaigns. Their models and saved audiences stay.

        Args:
            names: One campaign or several.
        """
        targeting.remove_campaigns(self.database, names)

    def train(
        self,
        names: Names = (),
        *,
        recipe: str = "auto",
        techniques: Sequence[str] | None = None,
        normalise: bool | None = None,
        top_k: int | None = None,
        split: Literal["time", "users"] = "time",
        seed: int = 0,
        shuffle_labels: bool = False,
        dry_run: bool = False,
        views: Sequence[str] | None = None,
    ) -> list[TrainResult]:
        """Train propensity models, and score all users.

        Args:
            names: One campaign or several. Default: all.
            recipe: "blend", "pooled", "logistic", "paper", "paper-frequency" or "recency-frequency". "auto" takes
                the best on validation days.
            techniques: For the paper's recipe: its features, such as ["frequency", "recency", "rel_long"].
            normalise: For the paper's recipe: scale each user's vector to length 1.
            top_k: For the paper's recipe: how many columns each campaign adds. Default: 100.
            split: Test on later days, or on 34% of users.
            seed: For sampling and splitting.
            shuffle_labels: A dry run on shuffled labels, to check for leakage: every AUC should be near 0.5.
            dry_run: Measure, but keep the models in use.
            views: The declared views to use as inputs, which can include "user_attributes". An empty list, or "none",
                uses none. Default: all but the real-time ones. With one of those, the examples are moments within
                the day.
        """
        options = TrainOptions(recipe, techniques, normalise, top_k, split, seed, shuffle_labels, dry_run, views)
        return targeting.train_campaigns(self.database, names, options)

    def score(self) -> int:
        """Bring the scores up to the published day and the latest models. Return how many campaigns were scored."""
        return targeting.score_campaigns(self.database)

    def predict(self, names: Names, as_of: Day | None = None) -> pd.DataFrame:
        """Return probabilities without storing them: a row for each known user, and a column for each campaign.

        Args:
            names: One campaign or several.
            as_of: Default: the published day.
        """
        return targeting.predict_scores(self.database, names, as_of)

    def score_users(
        self, name: str, user_ids: str | int | Iterable[str | int], at: datetime | str | None = None
    ) -> dict[str, float]:
        """Score users on request, with the real-time views that the campaign's model reads. Nothing is stored.

        Return the probability of a conversion by user id, for the users who have a loaded or pushed event. The
        process keeps the model and a few connections for later calls.

        Args:
            name: The campaign.
            user_ids: One user or several.
            at: An earlier moment, which must not be before the end of the model's training data. Default: now.
        """
        return targeting.score_users(self.database, name, user_ids, at)

    def explain(self, name: str, user_id: str, *, top: int = 10) -> Explanation:
        """Return the inputs that contribute most to a user's score.

        Args:
            name: The campaign.
            user_id: The user.
            top: How many inputs to list.
        """
        return targeting.explain_score(self.database, name, user_id, top=top)

    def audience(
        self,
        name: str,
        *,
        top: int | None = None,
        share: float | None = None,
        threshold: float | None = None,
        by: Literal["probability", "value"] = "probability",
        exclude_recent: int | None = None,
        users: str | None = None,
        holdout: float = 0.0,
        where: str | None = None,
    ) -> Audience:
        """Choose and save an audience for the published day. With no size, it is all known users.

        Args:
            name: The campaign.
            top: The best this many users.
            share: The best share of users, such as 0.05.
            threshold: Users at or over this probability, or expected value.
            by: What to rank by.
            exclude_recent: Leave out users who converted in this many last days, or since.
            users: A query. Only its user_id values are eligible, and its other columns are added.
            holdout: The share of the chosen users to set aside at random, as a control group.
            where: A condition on the current user attributes, such as "country = 'DE' and consent".
        """
        options = AudienceOptions(top, share, threshold, by, exclude_recent, users, holdout, where)
        return targeting.create_audience(self.database, name, options)

    def remove_audience(self, audience_id: int) -> None:
        """Delete a saved audience.

        Args:
            audience_id: Its id in tb.audiences.
        """
        targeting.remove_audience(self.database, audience_id)

    def lift(self, audience_id: int | Audience, *, start: Day | None = None, days: int | None = None) -> Lift:
        """Compare conversions in a saved audience and its holdout.

        Args:
            audience_id: Its id in tb.audiences, or what `audience` returned.
            start: When the campaign began. Default: the audience's day.
            days: How many days to count. Default: the campaign's window.
        """
        saved_id: Any = getattr(audience_id, "audience_id", audience_id)
        return targeting.measure_audience_lift(self.database, saved_id, start=start, days=days)

    def study(
        self, names: Names = (), *, experiments: Names = (), split: Literal["time", "users"] = "time", seed: int = 0
    ) -> list[Finding]:
        """Run the experiments of the temporal-features paper, and store the findings for the report.

        Args:
            names: One campaign or several. Default: all.
            experiments: Any of "techniques", "mixes", "sparse", "decay", "period", "campaigns", "shares",
                "histories" and "shorter". Default: all.
            split: Test on later days, or on 34% of users.
            seed: For sampling and splitting.
        """
        return targeting.study_campaigns(self.database, names, experiments=experiments, split=split, seed=seed)

    def report(self, path: FilePath = "report.html", *, title: str = "Audience report") -> Path:
        """Write the models' results and the features as one HTML file that works offline. Return its path.

        Args:
            path: It must end in .html.
            title: The page's heading.
        """
        from tbstore.operations.report import write_report

        with self.database.open_connection() as connection:
            return write_report(connection, Path(path), title)

    # Keyword profiles

    def set_keyword_events(
        self,
        search_event: str | None = None,
        click_event: str | None = None,
        impression_event: str | None = None,
        conversion_event: str | None = None,
    ) -> EventTypes:
        """Name the event types that carry keywords, and publish their statistics. None keeps a type as it is.

        Args:
            search_event: Searches. Their items are the keywords.
            click_event: Ad clicks. It can be the same as the searches.
            impression_event: Ad impressions. "" unsets it.
            conversion_event: Conversions. "" unsets it.
        """
        return keywords.set_keyword_events(self.database, search_event, click_event, impression_event, conversion_event)

    def load_keywords(self, table: FilePath | pd.DataFrame, *, keyword: str | None = None) -> int:
        """Replace the keywords that are known beside those of the events, the graph and the ads. Return how many.

        Args:
            table: A file or a DataFrame.
            keyword: The column of keywords. Default: "keyword".
        """
        return keywords.load_keywords(self.database, table, keyword=keyword)

    def load_keyword_graph(
        self, table: FilePath | pd.DataFrame, *, context: str | None = None, keyword: str | None = None
    ) -> int:
        """Replace the keyword graph. Return the number of edges.

        Args:
            table: A file or a DataFrame. A row says that ads on the keyword match searches for the context.
            context: The column of contexts. Default: "context".
            keyword: The column of keywords. Default: "keyword".
        """
        return keywords.load_keyword_graph(self.database, table, context=context, keyword=keyword)

    def build_keyword_graph(self, *, searches: bool = True, as_of: Day | None = None) -> int:
        """Replace the keyword graph with one derived from the keywords' words. Return the number of edges.

        Args:
            searches: Also link keywords that users search for together.
            as_of: Use only searches before this day.
        """
        return keywords.build_keyword_graph(self.database, searches=searches, as_of=as_of)

    def load_ads(
        self,
        table: FilePath | pd.DataFrame,
        *,
        ad: str | None = None,
        keyword: str | None = None,
        increment: str | None = None,
    ) -> int:
        """Replace the ads. Return the number of bids.

        Args:
            table: A file or a DataFrame, with a row for each bid.
            ad: The column of ads. Default: "ad".
            keyword: The column of keywords. Default: "keyword".
            increment: The column of bid increments. Default: "increment".
        """
        return keywords.load_ads(self.database, table, ad=ad, keyword=keyword, increment=increment)

    def match_keywords(self, queries: str | Iterable[str]) -> list[str | None]:
        """Return each raw query's best keyword, or None.

        Args:
            queries: One search query or several.
        """
        return keywords.match_keywords(self.database, queries)

    def train_keywords(
        self,
        search_event: str | None = None,
        click_event: str | None = None,
        impression_event: str | None = None,
        conversion_event: str | None = None,
        *,
        learner: str = LEARNERS[0],
        horizon: int | None = None,
        cutoffs: int = CUTOFFS,
    ) -> dict[str, Any]:
        """Train and store the next version of the keyword model. Return its version and metrics.

        Args:
            search_event: As in `set_keyword_events`.
            click_event: As in `set_keyword_events`.
            impression_event: As in `set_keyword_events`.
            conversion_event: As in `set_keyword_events`.
            learner: "logistic", "trees" or "perceptron".
            horizon: How many days ahead to predict. Default: 7, or less in a short log.
            cutoffs: On how many earlier days to simulate profiles.
        """
        event_types = (search_event, click_event, impression_event, conversion_event)
        return keywords.train_keywords(self.database, *event_types, learner=learner, horizon=horizon, cutoffs=cutoffs)

    def build_keyword_profiles(
        self, size: int | None = None, *, max_bytes: int | None = None, min_lift: float | None = None
    ) -> dict[str, Any]:
        """Fill tb.keyword_profiles for the published day. With no arguments, it takes those of the last build.

        Args:
            size: Keywords in a profile. Default: 20.
            max_bytes: Instead of `size`: the keywords' bytes in UTF-8, with one more for each.
            min_lift: Leave out keywords last seen at an age whose lift in tb.keyword_lift is lower.
        """
        return keywords.build_keyword_profiles(self.database, size, max_bytes=max_bytes, min_lift=min_lift)

    def evaluate_keywords(
        self,
        *,
        days: int | None = None,
        periods: int = 1,
        sizes: Sequence[int] = EVALUATION_SIZES,
        caches: Sequence[int] = EVALUATION_CACHE_SIZES,
        learners: Sequence[str] = LEARNERS,
        users: int = EVALUATION_USER_COUNT,
        cutoffs: int = CUTOFFS,
        increment: float = EVALUATION_INCREMENT,
    ) -> list[dict[str, Any]]:
        """Replay held-out days, fill tb.keyword_evaluation, and return its rows.

        Args:
            days: Days in a held-out period. Default: 7, or less in a short log.
            periods: How many held-out periods, at the end of the log.
            sizes: The profile sizes to compare.
            caches: The cookie cache sizes to compare. A full cookie is always added.
            learners: The first is used at every size, and the others at the size nearest to 20.
            users: The maximum number of users to replay.
            cutoffs: On how many earlier days to simulate profiles for training.
            increment: The bid increment as a share of the bid, for the revenue gain.
        """
        return keywords.evaluate_keywords(
            self.database, days=days, periods=periods, sizes=sizes, caches=caches, learners=learners, users=users,
            cutoffs=cutoffs, increment=increment,
        )  # fmt: skip

    def keyword_client(
        self,
        keys: Names | None = None,
        *,
        size: int = PROFILE_SIZE,
        cache_size: int | None = None,
        min_lift: float | None = None,
    ) -> ProfileClient:
        """Return an object that updates profile cookies from memory, without the database.

        Args:
            keys: The secret keys. The first one encrypts. Default: those in TBSTORE_COOKIE_KEYS.
            size: Keywords in a profile.
            cache_size: Further keywords to keep in the cookie. Default: all that fit.
            min_lift: As in `build_keyword_profiles`.
        """
        return keywords.create_keyword_client(self.database, keys, size=size, cache_size=cache_size, min_lift=min_lift)

    # Operations and privacy

    def run(self, config: FilePath = "tbstore.toml", *, backfill_from: Day | None = None) -> dict[str, Any] | None:
        """Run the daily pipeline. Return its row of tb.runs, or None if another run is in progress.

        If a step fails, the other steps still run, and then `RunError` is raised.

        Args:
            config: The TOML file that lists the sources and steps.
            backfill_from: Read table and query sources again from this day.
        """
        from tbstore.operations.config import read_config
        from tbstore.operations.pipeline import run_pipeline

        first_day = None if backfill_from is None else parse_day(backfill_from)
        return run_pipeline(self.database, read_config(Path(config)), first_day)

    def check(self, max_age_days: int = 1) -> health.Health:
        """Return the store's `problems`, and `warnings` about recent days with unusual volume.

        Args:
            max_age_days: The maximum age of the published day.
        """
        with self.database.open_connection() as connection:
            return health.check_health(connection, max_age_days)

    def verify(self, users: int = 100, *, repo: FilePath | None = None) -> Verification:
        """Compare online values, offline values, and values recomputed from the daily counts.

        Args:
            users: How many users to sample.
            repo: A Feast repo whose online store is checked too.
        """
        from tbstore.operations.verify import verify_features

        with self.database.open_connection() as connection:
            return verify_features(connection, users, Path(repo) if repo else None)

    def prune(self) -> date | None:
        """Drop the months that `keep_days` no longer covers. Return the first day that is kept."""
        with self.database.open_connection() as connection:
            return retention.prune_history(connection)

    def grant(self, role: str, kind: Literal["analyst", "server", "loader", "none"]) -> None:
        """Give a Postgres role one set of privileges.

        Args:
            role: An existing role.
            kind: The set of privileges. "none" revokes them.
        """
        with self.database.open_connection() as connection:
            roles.grant_role(connection, role, kind)

    def erase(self, users: UserIds) -> int:
        """Delete users everywhere, and skip their events from now on. Return how many of them had events.

        Args:
            users: One user id or several.
        """
        with self.database.open_connection() as connection:
            return privacy.erase_users(connection, privacy.parse_user_ids(users), opted_out=False)

    def opt_out(self, users: UserIds) -> int:
        """Erase users, and record that they refused tracking. Return how many of them had events.

        Args:
            users: One user id or several.
        """
        with self.database.open_connection() as connection:
            return privacy.erase_users(connection, privacy.parse_user_ids(users), opted_out=True)

    def export_erasures(self, path: FilePath) -> int:
        """Write the list of erased users, as salted hashes with no ids. Return their number.

        Args:
            path: The JSON file to write. An earlier list there is replaced, unless it has further users.
        """
        with self.database.open_connection() as connection:
            return privacy.export_erasure_list(connection, path)

    def apply_erasures(self, path: FilePath) -> int:
        """Erase the users of a list, as after restoring a backup. Return how many were not yet erased.

        Args:
            path: A file that `export_erasures` wrote for this store, or for the one that it was restored from.
        """
        with self.database.open_connection() as connection:
            return privacy.apply_erasure_list(connection, path)

    def export_user(self, user: str | int) -> dict[str, Any]:
        """Return all that is stored about a user, by table.

        Args:
            user: The user id.
        """
        with self.database.open_connection() as connection:
            return privacy.export_user(connection, *privacy.parse_user_ids([user]))

    def unregister_external_store(self, address: str) -> None:
        """Stop tracking an online store that no longer exists, so that erasures need not reach it.

        Args:
            address: The online store, as an erasure's error message names it.
        """
        with self.database.open_connection() as connection:
            privacy.unregister_external_store(connection, address)
