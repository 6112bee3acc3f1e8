"""Serves the view live_score, whose rows a model computes in this process."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from tbstore.db.snapshot import Snapshot
from tbstore.features.offline.bulk import ViewRequest
from tbstore.features.offline.reader import OfflineRead
from tbstore.features.online.plan import LookupRequest, LookupResult, ViewLookup
from tbstore.features.views.targeting import LIVE_SCORE_VIEW


def is_score_request(request: LookupRequest) -> bool:
    lookup, _ = request
    return isinstance(lookup, ViewLookup) and lookup.view is LIVE_SCORE_VIEW


def _score_by_campaign(
    campaigns: Sequence[str], fields: Sequence[str], score_rows: Callable[[str, list[int]], Sequence[object]]
) -> LookupResult:
    """Return `fields` for each row. As in campaign_score, a campaign with no usable model has no rows."""
    from tbstore.targeting.models.live_scoring import NoModelError

    indices_by_campaign = defaultdict(list)
    for index, campaign in enumerate(campaigns):
        indices_by_campaign[campaign].append(index)
    rows: LookupResult = [None] * len(campaigns)
    for campaign, indices in indices_by_campaign.items():
        with suppress(NoModelError):
            for index, score in zip(indices, score_rows(campaign, indices), strict=True):
                rows[index] = None if score is None else tuple(getattr(score, field) for field in fields)
    return rows


def read_online_scores(db: str, request: LookupRequest) -> LookupResult:
    """Return the rows of a request that satisfies `is_score_request`."""
    from tbstore.targeting.models.live_scoring import get_live_scorer

    lookup, (user_ids, campaigns) = request
    assert isinstance(lookup, ViewLookup)
    scorer = get_live_scorer(db)
    return _score_by_campaign(
        campaigns,
        [*lookup.fields, "as_of"],
        lambda campaign, indices: scorer.score_now(campaign, [user_ids[index] for index in indices]),
    )


@dataclass(frozen=True)
class OfflineScoreRead(OfflineRead):
    def fetch_rows(self, snapshot: Snapshot, request: ViewRequest, schema: pa.Schema) -> pa.Table:
        from tbstore.targeting.models.live_inputs import convert_to_table
        from tbstore.targeting.models.live_scoring import LiveScore, load_current_model, score_past_times

        user_ids, campaigns = request.key_columns
        times = pd.Series(request.times).dt.tz_localize("UTC")

        def score_rows(campaign: str, indices: list[int]) -> list[LiveScore | None]:
            model = load_current_model(snapshot.url, campaign)
            selected_ids = [user_ids[index] for index in indices]
            return score_past_times(
                snapshot, model, selected_ids, times.iloc[indices], uses_known_at=self.uses_known_at
            )

        return convert_to_table(_score_by_campaign(campaigns, schema.names, score_rows), schema)
