"""The pipeline of `tbstore run`, its config file and schedulers, and the health check."""

import inspect
import os
import subprocess
from datetime import UTC, datetime, time, timedelta
from unittest.mock import Mock

import psycopg
import pytest
from programs import TBSTORE, execute_as_superuser, run_program, wait_until
from reference import Event
from support import DAY, fetch_counts, fetch_rows, subtract_days, write_events

import tbstore
from tbstore.db.embedded.server import EmbeddedServer
from tbstore.errors import RunError
from tbstore.operations.config import KeywordProfilesConfig, KeywordTrainingConfig, SettingsConfig, TrainConfig
from tbstore.operations.timer import compute_next_daily_time
from tbstore.store import Store

WEB_SOURCE = '[sources.web]\nfiles = "web/*.csv"\n'
UNLIMITED_AGE_DAYS = 99_999


@pytest.fixture
def write_export(tmp_path):
    """A function that writes a CSV file with `events`, and a view by `user` at each of `ages` days before DAY."""

    def write_file(name, *ages, user="ann", events=()):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        write_events(path, [*(Event(user, "view", "a", subtract_days(age)) for age in ages), *events])
        modified_at = path.stat().st_mtime - 60  # A run waits for a recently modified file.
        os.utime(path, (modified_at, modified_at))
        return path

    return write_file


def fetch_counts_by_age(store):
    return [((DAY - day).days, event_count) for _, _, _, day, event_count, *_ in fetch_counts(store)]


def test_run_catches_up_and_is_idempotent(cli, store, file, write_export):
    config = file(WEB_SOURCE, "tbstore.toml")
    write_export("web/1.csv", 4)
    assert "1 new event, and the features are as of 2024-02-27" in cli.run("run", config).stdout
    for age in (3, 2, 1):
        write_export(f"web/{5 - age}.csv", age)
    cli.run("run", config)
    write_export("web/2.csv", 3)  # Copied again, with the same content.
    cli.run("run", config)
    assert fetch_counts_by_age(store) == [(4, 1), (3, 1), (2, 1), (1, 1)]
    assert fetch_rows(store, "SELECT outcome, events, published_day FROM tb.runs ORDER BY run_id") == [
        ("succeeded", 1, subtract_days(3)),
        ("succeeded", 3, DAY),
        ("succeeded", 0, DAY),
    ]


def test_overlapping_exports_count_each_day_once(store, file, write_export):
    for age in (3, 2, 1):
        write_export(f"web/{4 - age}.csv", age + 2, age + 1, age)
    with pytest.raises(RunError) as failure:
        store.run(file(WEB_SOURCE, "tbstore.toml"))
    [error_message] = failure.value.record["errors"]
    assert '`on_overlap = "replace"` if' in error_message
    assert "--" not in error_message
    assert store.run(file(WEB_SOURCE + 'on_overlap = "replace"', "tbstore.toml"))["outcome"] == "succeeded"
    assert fetch_counts_by_age(store) == [(age, 1) for age in (5, 4, 3, 2, 1)]
    write_export("web/1.csv", 5, 4, 3)  # An outdated export that is copied again must not undo the later ones.
    assert store.run(file(WEB_SOURCE + 'on_overlap = "replace"', "tbstore.toml"))["events"] == 0


def test_invalid_file_blocks_source_until_fixed(cli, store, file, write_export):
    config = file(WEB_SOURCE + '[sources.app]\nfiles = "app"\n', "tbstore.toml")
    write_export("app/all.csv", 3, 2, 1, user="bob")
    write_export("web/1.csv", 3)
    write_export("web/2.csv", events=[Event("ann", "view", "a", "never")])
    write_export("web/3.csv", 1)
    assert "2.csv, line 2, column day" in cli.run_failing("run", config)
    assert store.status()["published_day"] == subtract_days(2)
    assert store.status()["lagging_source"] == "web"
    result = cli.invoke("status", "--check", "--max-age", UNLIMITED_AGE_DAYS)
    assert result.exit_code == 1
    assert "Run 1 failed" in result.stderr
    write_export("web/2.csv", 2)
    cli.run("run", config)
    cli.run("status", "--check", "--max-age", UNLIMITED_AGE_DAYS)
    assert store.status()["published_day"] == DAY


def test_query_source_rereads_only_late_days(store, file):
    store.fetch_rows("CREATE TABLE log (user_id text, day date)")
    store.fetch_rows("INSERT INTO log VALUES ('ann', %s), ('ann', %s)", [subtract_days(9), subtract_days(2)])
    config = file('[sources.db]\nquery = "select * from log where day >= {since}"', "tbstore.toml")
    store.run(config)
    store.fetch_rows("DELETE FROM log WHERE day = %s", [subtract_days(9)])
    store.fetch_rows("INSERT INTO log VALUES ('ann', %s), ('ann', %s)", [subtract_days(2), subtract_days(1)])
    assert [store.run(config)["errors"] for _ in range(2)] == [[], []]
    assert fetch_counts_by_age(store) == [(9, 1), (2, 2), (1, 1)]


def test_run_applies_changed_settings_and_prunes(store, file, write_export):
    write_export("web/1.csv", 200, 1)
    store.run(file(WEB_SOURCE, "tbstore.toml"))
    record = store.run(file(WEB_SOURCE + "[settings]\ndecay = 2\nkeep_days = 60", "tbstore.toml"))
    assert record["steps"] == ["Published 2024-03-01.", "Pruned the days before 2024-01-01."]
    assert fetch_rows(store, "SELECT intensity FROM tb.user_interests") == [([0.5],)]


def test_run_rescores_campaigns_and_retrains_when_due(store, file, write_export):
    events = [
        Event(f"u{n}", "view", "a", subtract_days(age)) for n in range(300) for age in range(2 + n % 7, 90, 7 + n % 5)
    ]
    events += [Event(user, "buy", "a", day) for user, _, _, day, _ in events if int(user[1:]) % 3 == 0]
    write_export("web/1.csv", events=events)
    config = file('train.recipe = "paper"\n' + WEB_SOURCE, "tbstore.toml")
    store.run(config)
    store.add_campaign("buyers", event_type="buy")
    scores_query = "SELECT DISTINCT as_of, model_version FROM tb.scores"
    assert store.run(config)["errors"] == []
    assert fetch_rows(store, scores_query) == [(subtract_days(1), 1)]
    write_export("web/2.csv", 1)
    assert store.run(config)["errors"] == []
    assert fetch_rows(store, scores_query) == [(DAY, 1)]
    store.fetch_rows("UPDATE tb_private.models SET trained_at = now() - interval '7 days'")
    assert store.run(config)["errors"] == []
    assert fetch_rows(store, scores_query) == [(DAY, 2)]


def test_run_retrains_keyword_model_when_due(store, file, write_export):
    write_export("web/1.csv", *range(1, 12))
    config = file("train_keywords.horizon = 3\n" + WEB_SOURCE, "tbstore.toml")
    store.run(config)
    store.train_keywords("view", "view", horizon=2)
    horizons_query = "SELECT settings ->> 'horizon_days' FROM tb.models ORDER BY version"
    assert store.run(config)["errors"] == []
    assert fetch_rows(store, horizons_query) == [("2",)]
    store.fetch_rows("UPDATE tb_private.models SET trained_at = now() - interval '7 days'")
    assert store.run(config)["steps"][-2:] == ["Trained the keyword model, version 2.", "Built the keyword profiles."]
    assert fetch_rows(store, horizons_query) == [("2",), ("3",)]


def test_concurrent_run_is_skipped_and_killed_run_is_reported(cli, store, file, write_export):
    write_export("web/1.csv", 1)
    config = file(WEB_SOURCE, "tbstore.toml")
    with psycopg.connect(store.url) as writer:
        writer.execute("CALL tb_private.acquire_write_lock()")
        with run_program(*TBSTORE, "--db", store.url, "run", config):
            wait_until(lambda: store.status()["last_run"] == "running")
            assert "Another run is under way" in cli.run("run", config).stdout
    wait_until(lambda: store.status()["last_run"] == "interrupted")
    assert any("was killed" in problem for problem in store.check().problems)
    assert store.run(config)["published_day"] == DAY


def test_timer_continues_after_failed_run(store, file, write_export):
    config = file(WEB_SOURCE, "tbstore.toml")
    with run_program(*TBSTORE, "--db", store.url, "run", config, "--every", 0.005, stderr=subprocess.DEVNULL):
        wait_until(lambda: fetch_rows(store, "SELECT FROM tb.runs WHERE outcome = 'failed'"))
        write_export("web/1.csv", 1)
        wait_until(lambda: fetch_rows(store, "SELECT FROM tb.runs WHERE outcome = 'succeeded'"))
    assert store.status()["published_day"] == DAY


def test_daily_time_follows_daylight_saving():
    before_transition = datetime(2024, 3, 30, 3, tzinfo=UTC)
    assert compute_next_daily_time(before_transition, time(3), "Europe/London") == datetime(2024, 3, 31, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("config", "expected_text"),
    [
        ("[sources.web", "not TOML"),
        (WEB_SOURCE + 'usr = "id"', "no option 'usr'. Did you mean 'user'?"),
        ("retrain-days = 1", "toml: there is no option 'retrain-days'. Did you mean 'retrain_days'?"),
        ("train = { recipy = 'paper' }", "train: there is no option 'recipy'. Did you mean 'recipe'?"),
        ("train.recipe = 'papre'", "train.recipe: must be one of auto, blend"),
        ("train.split = 'days'", "train.split: Input should be 'time' or 'users'"),
        ("train.techniques = 'recency'", "train.techniques: Input should be a valid list"),
        ("train_keywords.learner = 'forest'", "train_keywords.learner: must be one of logistic"),
        ("train_keywords.horizon = 0", "train_keywords.horizon: Input should be greater than 0"),
        ("keyword_profiles = { size = 5, max_bytes = 90 }", "got size=5, max_bytes=90"),
        ("[settings]\ncolour = 1", "The options are: timezone, decay"),
        (WEB_SOURCE.replace("web/*.csv", "*.toml") + "year = 24", "`year` has four digits"),
        ('[sources.web]\nfile = "a.csv"', "Did you mean 'files'?"),
        (WEB_SOURCE + 'on-overlap = "maybe"', "on_overlap: Input should be 'stop'"),
        ('folder = "logs"', "no option 'folder'"),
        ("[sources.web]", "one of files, table and query"),
        ('db = ["postgresql://me:s3cret@/shop"]', "db: Input should be a valid string"),
        (WEB_SOURCE, "no file at web/"),
    ],
)
def test_invalid_config_is_reported(cli, file, config, expected_text):
    message = cli.run_failing("run", file(config, "tbstore.toml"))
    assert expected_text in message
    assert "s3cret" not in message


@pytest.mark.parametrize(
    ("section", "method"),
    [
        (SettingsConfig, Store.init),
        (TrainConfig, Store.train),
        (KeywordTrainingConfig, Store.train_keywords),
        (KeywordProfilesConfig, Store.build_keyword_profiles),
    ],
)
def test_config_keys_match_store_parameters(section, method):
    assert section.model_fields.keys() == inspect.signature(method).parameters.keys() - {"self", "names"}


def test_step_error_without_message_is_recorded_by_type(store, file, monkeypatch):
    monkeypatch.setattr("tbstore.operations.pipeline.prune_history", Mock(side_effect=MemoryError))
    with pytest.raises(RunError) as failure:
        store.run(file("", "tbstore.toml"))
    assert "Pruning: MemoryError" in failure.value.record["errors"]


def test_check_fails_on_stale_features(cli, store, file):
    today = datetime.now(UTC).date()
    for age, exit_code in ((3, 1), (1, 0)):
        store.load(file(f"user,day\nann,{today - timedelta(days=age)}\n"))
        store.refresh()
        result = cli.invoke("status", "--check")
        assert (result.exit_code, "stale" in result.stderr) == (exit_code, bool(exit_code))


def test_refresh_warns_when_as_of_is_far_from_events(cli, store, write_export):
    store.load(write_export("1.csv", 1))
    assert "Warning" not in cli.run("refresh", "--as-of", DAY).stderr
    assert "features are empty" in cli.run("refresh", "--as-of", subtract_days(5)).stderr
    assert "complete only through 2024-02-29" in cli.run("refresh", "--as-of", datetime.now(UTC).date()).stderr
    assert "complete only through 2024-02-29" in store.check().problems[0]


@pytest.mark.parametrize("datestyle", ["German", "SQL, DMY"])
def test_run_is_independent_of_datestyle(store, file, write_export, monkeypatch, datestyle):
    monkeypatch.setenv("PGDATESTYLE", datestyle)
    write_export("web/1.csv", 1)
    assert store.run(file(WEB_SOURCE, "tbstore.toml"))["errors"] == []
    assert store.status()["published_day"] == DAY
    assert store.verify().differences == []


def test_check_flags_volume_and_mix_anomalies_but_not_weekends(cli, store, file):
    counts_by_day = {}  # (view_count, buy_count)
    for age in range(1, 40):
        day = subtract_days(age)
        is_weekend = day.weekday() > 4
        counts_by_day[day] = (200, 10) if is_weekend else (2000 + age * 9, 100)
    counts_by_day |= {subtract_days(1): (700, 35), subtract_days(2): (2000, 0), subtract_days(3): (0, 0)}
    rows = (f"ann,{day},view,{views}\nann,{day},buy,{buys}\n" for day, (views, buys) in counts_by_day.items())
    store.load(file("user,day,event,count\n" + "".join(rows)))
    store.refresh()
    assert [warning.split(", where")[0] for warning in store.check().warnings] == [
        "On 2024-02-27 the source 'default' has 0 events",
        "On 2024-02-28 the source 'default' has 0.0% 'buy' events",
        "On 2024-02-29 the source 'default' has 735 events",
    ]
    assert "735 events" in cli.run("status", "--check", "--max-age", UNLIMITED_AGE_DAYS).stderr
    assert cli.invoke("status", "--strict", "--max-age", UNLIMITED_AGE_DAYS).exit_code == 1


def test_pg_cron_runs_refresh(tmp_path, write_export):
    server = EmbeddedServer(tmp_path / "store")
    try:
        store = tbstore.connect(server.directory)
        if not fetch_rows(store, "SELECT FROM pg_available_extensions WHERE name = 'pg_cron'"):
            pytest.skip("pg_cron is not installed for this Postgres")
        [(database, owner)] = fetch_rows(store, "SELECT current_database(), current_user")
        store.load(write_export("1.csv", 1))
        with (server.directory / "embedded-postgres/data/postgresql.conf").open("a") as settings:
            settings.write("shared_preload_libraries = pg_cron\ncron.use_background_workers = on\n")
            settings.write(f"cron.database_name = {database}\n")
        store.stop()
        execute_as_superuser(store.url, f"CREATE EXTENSION pg_cron; GRANT USAGE ON SCHEMA cron TO {owner}")
        # @reboot runs the job at the next start. Before pg_cron 1.5, any other schedule takes up to a minute.
        store.fetch_rows("SELECT cron.schedule('tbstore', '@reboot', 'CALL tb.refresh()')")
        store.stop()
        wait_until(
            lambda: fetch_rows(store, "SELECT FROM cron.job_run_details WHERE status IN ('succeeded', 'failed')")
        )
        assert fetch_rows(store, "SELECT as_of, user_id FROM tb.user_stats") == [(DAY, "ann")]
    finally:
        server.stop()
