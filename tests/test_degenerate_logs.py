"""Training on logs whose distribution differs from the simulator's."""

import numpy as np
from reference import Event
from support import fetch_rows, subtract_days, write_events


def generate_random_events(rng, event_type, count, days):
    return [
        Event(f"u{rng.integers(300)}", event_type, f"i{rng.integers(6)}", subtract_days(int(rng.integers(1, days))))
        for _ in range(count)
    ]


def test_training_selects_rare_predictive_event_type(store, tmp_path):
    rng = np.random.default_rng(0)
    noise = [event for number in range(8) for event in generate_random_events(rng, f"noise{number}", 2000, 100)]
    wishes = generate_random_events(rng, "wish", 500, 100)
    purchases = [
        wish._replace(event_type="buy", day=wish.day + (subtract_days(0) - subtract_days(7)))
        for wish in wishes
        if wish.day < subtract_days(7)
    ]
    store.load(write_events(tmp_path / "events.csv", noise + wishes + purchases))
    store.refresh()
    store.add_campaign("c", event_type="buy", items=["i0"])
    assert store.train(recipe="pooled")[0].auc > 0.95
    assert store.predict("c")["c"].tolist() == [
        s for (s,) in fetch_rows(store, 'SELECT score FROM tb.scores ORDER BY user_id COLLATE "C"')
    ]


def test_overlapping_windows_do_not_multiply_conversions(cli, store, tmp_path):
    events = generate_random_events(np.random.default_rng(0), "view", 3000, 23) + [
        Event(f"u{n}", "buy", "i0", subtract_days(9)) for n in range(4)
    ]
    store.load(write_events(tmp_path / "events.csv", events))
    store.add_campaign("c", event_type="buy")
    assert "it has 4 conversions" in cli.run_failing("train")


def test_conversions_only_in_test_period_give_no_auc(cli, store, tmp_path):
    rng = np.random.default_rng(0)
    store.load(
        write_events(
            tmp_path / "events.csv",
            generate_random_events(rng, "view", 3000, 100) + generate_random_events(rng, "buy", 60, 8),
        )
    )
    store.refresh()
    store.add_campaign("c", event_type="buy")
    [result] = cli.run_json("train")
    assert (result["version"], result["auc"]) == (1, None)
    assert "could not be tested" in result["caveat"]
    assert "not tested" in cli.run("audience", "c", "--top", 3).stderr
    assert "could not be tested" in store.report(tmp_path / "report.html").read_text()
