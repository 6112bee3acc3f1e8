"""A stock Redis online store, on a real redis-server."""

from datetime import UTC, datetime

import pandas as pd
import pytest
import redis
from feast.data_source import PushMode
from feast_support import apply_repo, assert_views_match, make_online_reader
from programs import find_free_port, run_redis_server
from reference import Event
from support import DAY, fetch_rows, find_tables_containing, subtract_days, write_events

from tbstore.features.views.builtin import VIEWS
from tbstore.simulate.output import write_simulation
from tbstore.simulate.searches import EVENT_TYPES
from tbstore.simulate.shop import Simulation

EVENTS = [Event(user, "view", "a", subtract_days(age)) for user in ("erika", "bob") for age in (1, 3)]
EVENTS += [Event("lapsing", "view", "a", subtract_days(56)), Event("bob", "buy", "b", subtract_days(56))]


def materialize_views(feast):
    feast.materialize_incremental(datetime.now(UTC))


def create_redis_repo(store, tmp_path, connection_string):
    store.load(write_events(tmp_path / "events.csv", EVENTS))
    return apply_repo(
        store, online_store={"type": "redis", "connection_string": connection_string}, directory=tmp_path / "repo"
    )


def test_redis_copy_matches_and_drops_lapsed_and_erased_users(store, tmp_path):
    port = find_free_port()
    with run_redis_server(port, tmp_path), redis.Redis("127.0.0.1", port) as client:
        feast = create_redis_repo(store, tmp_path, f"127.0.0.1:{port}")
        materialize_views(feast)
        assert_views_match(make_online_reader(feast), EVENTS, DAY)

        later_events = [Event("bob", "view", "a", DAY)]
        store.load(write_events(tmp_path / "later.csv", later_events))
        materialize_views(feast)
        assert_views_match(make_online_reader(feast), EVENTS + later_events, subtract_days(-1))
        assert (len(client.keys("*lapsing*")), len(client.keys("*erika*"))) == (1, 2)  # user_stats keeps a lapsed user.

        store.erase("erika")
        assert client.keys("*erika*") == []
        event = pd.DataFrame(
            [
                {
                    "user_id": "erika",
                    "event_type": "view",
                    "item": "a",
                    "value": 0.0,
                    "event_timestamp": pd.Timestamp(DAY, tz="UTC"),
                }
            ]
        )
        with pytest.raises(KeyError, match="push_with_to_offline"):
            feast.write_to_online_store("pushed_events", event)
        feast.push("events", pd.concat([event, event.assign(user_id="new")]), to=PushMode.OFFLINE)
        materialize_views(feast)
        assert (client.keys("*erika*"), len(client.keys("*new*"))) == ([], 2)


def test_erasure_fails_while_redis_is_unreachable(cli, store, tmp_path):
    port = find_free_port()
    with run_redis_server(port, tmp_path, "s3cret"), redis.Redis("127.0.0.1", port, password="s3cret") as client:
        materialize_views(create_redis_repo(store, tmp_path, f"127.0.0.1:{port},password=s3cret"))
        client.save()
    message = cli.run_failing("erase", "erika")
    assert "NOT complete" in message
    assert f"127.0.0.1:{port}" in message
    assert "s3cret" not in message
    assert fetch_rows(store, "SELECT FROM tb.users WHERE user_id = 'erika'") == []
    assert fetch_rows(store, "SELECT FROM tb_private.external_views AS v WHERE v::text LIKE '%s3cret%'") == []
    assert any("still holds 1 erased user" in problem for problem in store.check().problems)

    with run_redis_server(port, tmp_path, "s3cret"), redis.Redis("127.0.0.1", port, password="s3cret") as client:
        assert client.keys("*erika*")
        cli.run("erase", "erika")
        assert (client.keys("*erika*"), store.status()["unfinished_erasures"]) == ([], 0)
    cli.run("feast", "forget", message.split("'")[1])
    assert store.erase("bob") == 1


def test_all_views_are_copied_to_redis(store, file, tmp_path):
    path = tmp_path / "events.parquet"
    write_simulation(path, Simulation(users=120, items=12, days=100))
    store.load(path, user="'person-' || user_id || '-'")
    items = fetch_rows(store, "SELECT DISTINCT item FROM tb.pairs WHERE event_type = 'view'")
    store.load_items(file("item,category\n" + "".join(f"{item},c{len(item)}\n" for (item,) in items)))
    store.refresh()
    store.add_campaign("viewers", event_type="view")
    store.train(recipe="paper")
    store.train_keywords(EVENT_TYPES[0], EVENT_TYPES[2], EVENT_TYPES[1], cutoffs=2)
    assert "Built the keyword profiles." in store.run(file("keyword_profiles.size = 3", "tbstore.toml"))["steps"]
    port = find_free_port()
    with run_redis_server(port, tmp_path), redis.Redis("127.0.0.1", port) as client:
        settings = {"type": "redis", "connection_string": f"127.0.0.1:{port}"}
        feast = apply_repo(store, online_store=settings, directory=tmp_path / "repo")
        materialize_views(feast)
        copied_views_query = (
            "SELECT feature_view FROM tb_private.external_views JOIN tb_private.external_keys USING (external_view_id)"
        )
        stored_views = VIEWS.keys() - {"live_score"}
        input_views = ["campaign_inputs", "campaign_event_inputs"]
        assert {name for (name,) in fetch_rows(store, copied_views_query)} == stored_views - set(input_views)
        feast.materialize_incremental(datetime.now(UTC), input_views)
        assert {name for (name,) in fetch_rows(store, copied_views_query)} == stored_views
        query = "SELECT user_id, campaign, interest_count FROM tb.campaign_inputs LIMIT 1"
        [(user_id, campaign, interest_count)] = fetch_rows(store, query)
        rows = [{"user_id": user_id, "campaign": campaign}]
        response = feast.get_online_features(["campaign_inputs:interest_count"], rows).to_dict()
        assert response["interest_count"] == [interest_count]
        assert store.verify(10, repo=tmp_path / "repo").differences == []

        [(user,)] = fetch_rows(store, "SELECT max(user_id) FROM tb.keyword_profiles")
        store.fetch_rows("ANALYZE")
        store.erase(user)
        assert (find_tables_containing(store, user), client.keys(f"*{user}*")) == (set(), [])
