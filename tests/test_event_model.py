"""Random sequences of writes against a plain in-memory model of the store."""

import random
from collections import Counter
from datetime import timedelta

import pandas as pd
import pytest
import reference
from event_support import assert_stored_events, generate_events, read_server_time, write_event_log
from support import DAY, assert_close, fetch_rows, fetch_sql_features, subtract_days

from tbstore.errors import QueryError
from tbstore.events import pipeline

STEP_COUNT = 28
FIRST_DAY = subtract_days(30)


class Scenario:
    """Each step changes the store and the model alike.

    The model is a list of loads, each with the events that its files had and the ids of those that it removed.
    The current events are what replaying that list gives, so an unload is the removal of an entry.
    """

    def __init__(self, store, directory, seed):
        self.store = store
        self.directory = directory
        self.random = random.Random(seed)
        self.options = {"event_id": "event_id"} if seed % 2 else {}
        self.loads = {}
        self.pending = {}
        self.pushes = []
        self.erased_users = set()
        self.day_count = self.step_count = 0
        self.snapshots = []

    def replay_loads(self, *, include_pushes=True):
        events = {}
        for is_push, loaded, removed_ids in self.loads.values():
            if include_pushes or not is_push:
                events = {key: event for key, event in events.items() if key not in removed_ids}
                events |= {event.event_id: event for event in loaded}
        kept_events = (event for event in events.values() if event.user_id not in self.erased_users)
        return sorted(kept_events, key=lambda event: event.event_timestamp)

    def generate_day_events(self, day_index, count):
        self.step_count += 1
        day = FIRST_DAY + timedelta(days=day_index)
        return generate_events(day, count, seed=(self.random.random(), self.step_count), user_count=12, item_count=3)

    def load_files(self, files, *, removed=(), **options):
        paths = []
        for events in files:
            self.step_count += 1
            paths.append(write_event_log(self.directory / f"{self.step_count}.csv", events))
        load_id = self.store.load(paths, **options, **self.options).load_id
        if load_id:
            self.loads[load_id] = (False, [e for events in files for e in events], {e.event_id for e in removed})

    def choose_day_events(self):
        day = FIRST_DAY + timedelta(days=self.random.randrange(self.day_count))
        return [event for event in self.replay_loads(include_pushes=False) if event.event_timestamp.date() == day]

    def load_next_day(self):
        late_rows = self.generate_day_events(self.random.randrange(self.day_count), 2) if self.day_count else []
        self.load_files([late_rows + self.generate_day_events(self.day_count, 40)], replace=self.random.random() < 0.5)
        self.day_count += 1

    def load_shards(self):
        events = self.generate_day_events(self.day_count, 60)
        self.load_files([events[0::3], events[1::3]])
        self.load_files([events[2::3]], add=True)
        self.day_count += 1

    def load_late_rows(self):
        self.load_files([self.generate_day_events(self.random.randrange(self.day_count), 3)], add=True)

    def reexport_days(self):
        events = self.choose_day_events() + self.generate_day_events(self.day_count, 30)
        self.random.shuffle(events)
        self.load_files([events], **self.random.choice([{}, {"add": True}, {"replace": True}]))
        self.day_count += 1

    def reexport_window(self):
        events = self.replay_loads(include_pushes=False)
        self.load_files(
            [events[self.random.randrange(len(events) // 2 + 1) :] + self.generate_day_events(self.day_count, 30)],
            add=True,
        )
        self.day_count += 1

    def correct_day(self):
        events = self.choose_day_events()
        if len(events) >= 30:
            # Without ids, a file that lost its only row looks like a shard, so remove rows of the largest load.
            largest_load = max(
                (loaded for is_push, loaded, _ in self.loads.values() if not is_push),
                key=lambda loaded: len(set(loaded) & set(events)),
            )
            inner_events = [event for event in events[1:-1] if event in largest_load and event.event_type == "view"]
            removed = self.random.sample(inner_events, min(2, len(inner_events) // 8))
            corrected = [e._replace(value=e.value + 1) if self.random.random() < 0.2 else e for e in events]
            removed_ids = {event.event_id for event in removed}
            self.load_files([[e for e in corrected if e.event_id not in removed_ids]], removed=removed, replace=True)

    def unload_latest(self):
        load_ids = [load_id for load_id, (is_push, _, _) in self.loads.items() if not is_push]
        if len(load_ids) > 1:
            self.store.unload(load_ids[-1])
            del self.loads[load_ids[-1]]

    def unload_earlier_load(self):
        """Unload a random load, unless there are corrections: a correction of unloaded events is undefined."""
        has_no_removals = all(not removed_ids for _, _, removed_ids in self.loads.values())
        distinct_values = {(event.event_id, event.value) for _, events, _ in self.loads.values() for event in events}
        versions = Counter(event_id for event_id, _ in distinct_values)
        load_ids = [load_id for load_id, (is_push, _, _) in self.loads.items() if not is_push][:-1]
        if has_no_removals and max(versions.values(), default=1) == 1 and load_ids:
            load_id = self.random.choice(load_ids)
            try:
                self.store.unload(load_id)
                del self.loads[load_id]
            except QueryError as error:
                assert "could count twice" in str(error)

    def push_events(self, events):
        frame = pd.DataFrame(events)
        summary = self.store.push(frame if self.options else frame.drop(columns="event_id"))
        known_ids = {event.event_id for event in self.replay_loads()} | self.pending.keys()
        new_events = [e for e in events if e.event_id not in known_ids and e.user_id not in self.erased_users]
        assert summary.accepted == len(new_events)
        self.pending |= {event.event_id: event for event in new_events}

    def push_new_events(self):
        self.pushes.append(self.generate_day_events(self.random.randrange(self.day_count), 8))
        self.push_events(self.pushes[-1])

    def retry_push(self):
        if self.pushes:
            self.push_events(self.random.choice(self.pushes))

    def erase_user(self):
        user_id = f"u{self.random.randrange(3)}"
        self.store.erase(user_id)
        self.erased_users.add(user_id)
        self.pending = {key: event for key, event in self.pending.items() if event.user_id != user_id}

    def refresh_store(self):
        self.store.refresh(DAY)
        if self.pending:
            [(load_id,)] = fetch_rows(self.store, "SELECT max(load_id) FROM tb.loads")
            self.loads[load_id] = (True, list(self.pending.values()), set())
            self.pending = {}
        assert self.store.verify().differences == []

    def assert_features(self, events, known_at=None):
        rows = [reference.Event(*e[:3], e.event_timestamp.date()) for e in events if e.user_id not in self.erased_users]
        actual = fetch_sql_features(self.store, "tb.features_at(%s, known_at => %s::timestamptz)", [DAY, known_at])
        assert_close(actual, reference.compute_features(rows, DAY))


STEPS = [
    Scenario.load_next_day,
    Scenario.load_shards,
    Scenario.load_late_rows,
    Scenario.reexport_days,
    Scenario.reexport_window,
    Scenario.correct_day,
    Scenario.unload_latest,
    Scenario.unload_earlier_load,
    Scenario.push_new_events,
    Scenario.retry_push,
    Scenario.erase_user,
    Scenario.refresh_store,
]


@pytest.mark.parametrize("seed", range(4))
def test_store_matches_model_after_every_step(store, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(pipeline, "BATCH_ROW_COUNT", 60)
    scenario = Scenario(store, tmp_path, seed)
    for step in [Scenario.load_next_day, *scenario.random.choices(STEPS, k=STEP_COUNT), Scenario.refresh_store]:
        print(step.__name__)  # Shown if the test fails.
        step(scenario)
        events = scenario.replay_loads()
        assert_stored_events(store, events)
        scenario.assert_features(events)
        scenario.snapshots.append((events, read_server_time(store)))
    for events, known_at in scenario.snapshots:
        scenario.assert_features(events, known_at)
