"""Applying declared views: transactions, versions, dependents, wrong definitions and the expression language."""

import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pandas as pd
import pytest
from declared_support import assert_equal_rows, define_view, fetch_view
from programs import create_role
from support import DAY, Cli, fetch_rows, subtract_days

from tbstore import FeatureDefinition, ViewDefinition
from tbstore.db.compiler.expressions import compile_expression
from tbstore.db.compiler.terms import Term
from tbstore.errors import DefinitionError, TbstoreError
from tbstore.features.declared import limits

SPECIAL_TEXT = 'it\'s 100% $$ %s %(x)s {0} \\ "quoted"; --'
EVENTS = pd.DataFrame(
    [
        ("u1", "buy", "a", subtract_days(1), 10.0, "app", SPECIAL_TEXT),
        ("u1", "buy", "b", subtract_days(10), 5.0, "web", "o2"),
        ("u2", "view", "a", subtract_days(3), 0.0, "app", None),
    ],
    columns=["user_id", "event_type", "item", "time", "value", "device", "order"],
)
COUNT = {"function": "count"}
SPENDING = """
[views.spending.features]
spend = { event_type = "buy", function = "sum", windows = ["7d", "30d"] }
"""
VISITS = """
[views.visits.features]
visits = { function = "active_days" }
"""


@pytest.fixture(scope="module")
def loaded_store(new_store):
    with new_store() as store:
        store.load(EVENTS, time="time", properties=["device", "order"])
        attributes = {"user_id": "u1", "valid_from": [subtract_days(20), subtract_days(5)], "tier": ["basic", "gold"]}
        store.load_users(pd.DataFrame(attributes).assign(credit=4.0, consent=True, joined=date(2024, 1, 1)))
        store.refresh(DAY)
        yield store


@pytest.fixture
def store(new_store, loaded_store):
    with new_store(loaded_store) as copy:
        yield copy


@pytest.fixture
def apply_toml(store, file):
    """A function that applies TOML text, and returns the name, action and version of each change."""

    def apply_text(text, name="features.toml", **options):
        changes = store.apply_definitions(file(text, name), **options)
        return [(change.name, change.action, change.version) for change in changes]

    return apply_text


def read_state(store):
    """Return the stored versions, and the oid and name of each generated object."""
    objects = """
        SELECT oid, relname FROM pg_class WHERE relnamespace::regnamespace::text IN ('tb_features', 'tb_rollups')
        UNION SELECT oid, proname FROM pg_proc WHERE pronamespace::regnamespace::text IN ('tb_features', 'tb_rollups')
    """
    return fetch_rows(store, "SELECT * FROM tb.feature_views ORDER BY 1, 2"), sorted(fetch_rows(store, objects))


def test_failed_dry_and_unchanged_applies_change_nothing(store, cli, file, apply_toml):
    apply_toml(SPENDING)
    state = read_state(store)
    changed_text = SPENDING.replace("7d", "14d")
    with pytest.raises(DefinitionError, match=r"views\.visits"):
        apply_toml(changed_text + VISITS.replace("active_days", "active"))
    changes = cli.run_json("apply", file(changed_text + VISITS, "features.toml"), "--dry-run")
    assert [(change["action"], change["added"], change["removed"]) for change in changes] == [
        ("change", ["spend_14d"], ["spend_7d"]),
        ("create", ["visits"], []),
    ]
    assert apply_toml("# A comment\n" + SPENDING.replace('"buy"', '["buy"]')) == [("spending", "keep", 1)]
    assert read_state(store) == state


def test_element_limit_rolls_back_built_rollups(store, monkeypatch):
    views = [
        define_view("first", {"events": COUNT}),
        define_view("second", {"orders": {"function": "count_distinct", "column": "order"}}),
    ]
    monkeypatch.setattr(limits, "MAX_ELEMENT_COUNT", 1)
    with pytest.raises(DefinitionError, match=r"views\.second\.features\.orders\.column: one entity has 2 pairs"):
        store.apply_definitions(views)
    assert read_state(store) == ([], [])
    monkeypatch.setattr(limits, "MAX_ELEMENT_COUNT", 2)
    store.apply_definitions(views)


def test_versions_reuse_rollup_and_only_own_file_drops(store, cli, apply_toml):
    apply_toml(SPENDING)
    apply_toml(VISITS, "other.toml")
    rollup_query = "SELECT ('tb_rollups.' || rollup_name)::regclass::oid FROM tb.feature_views WHERE version = %s"
    first_rollups = fetch_rows(store, rollup_query, [1])
    assert apply_toml(SPENDING.replace("7d", "10d")) == [("spending", "change", 2)]
    assert fetch_rows(store, rollup_query, [2])[0] in first_rollups
    assert fetch_view(store, "spending")["u1",] == {"spend_10d": 15, "spend_30d": 15}

    for misspelt_text in (SPENDING.replace("views.", "view."), SPENDING.replace("views.", "")):
        with pytest.raises(DefinitionError, match=r"Did you mean \[views.spending.features\]"):
            apply_toml("[views]\n" + misspelt_text)
    with pytest.raises(DefinitionError, match="leave an empty"):
        apply_toml("")
    assert apply_toml("[views]") == [("spending", "drop", 2)]
    assert fetch_view(store, "visits")["u1",] == {"visits": 2}

    assert "Did you mean 'visits'" in cli.run_failing("features", "drop", "visit")
    cli.run("features", "drop", "visits")
    assert read_state(store)[1] == []
    assert apply_toml(SPENDING) == [("spending", "create", 3)]


def test_run_applies_views_of_config(store, cli, file):
    config = file(SPENDING, "tbstore.toml")
    cli.run("run", config)
    assert fetch_view(store, f"spending_at('{DAY}')")["u1",] == {"spend_7d": 10, "spend_30d": 15}
    cli.run("run", file(VISITS, "tbstore.toml"))
    assert fetch_rows(store, "SELECT name FROM tb.feature_views WHERE is_current") == [("visits",)]
    cli.run("run", file("", "tbstore.toml"))
    assert fetch_rows(store, "SELECT name FROM tb.feature_views WHERE is_current") == []


@pytest.mark.parametrize("relation", ["spending", f"spending_at('{DAY}')"])
def test_analyst_view_blocks_changes_to_its_columns(store, apply_toml, relation):
    apply_toml(SPENDING)
    store.fetch_rows(f"CREATE VIEW public.total AS SELECT sum(spend_30d) FROM tb_features.{relation}")
    extended_text = SPENDING.replace('"7d"', '"1d", "7d"')
    assert apply_toml(extended_text) == [("spending", "change", 2)]
    for source in ("spending", f"spending_at('{DAY}')", f"spending_at('{DAY}', now())"):
        assert fetch_view(store, source)["u1",] == {"spend_1d": 10, "spend_7d": 10, "spend_30d": 15}

    filtered_text = extended_text.replace("function", "where = \"device = 'web'\", function")
    with pytest.raises(DefinitionError, match=r"total reads spend_30d.*--force"):
        apply_toml(filtered_text)
    for text in ("[views]", extended_text.replace(', "30d"', "")):
        with pytest.raises(DefinitionError, match="SQL objects depend on it: total"):
            apply_toml(text, force=True)
    assert fetch_rows(store, "TABLE public.total") == [(15,)]
    apply_toml(filtered_text, force=True)
    assert fetch_rows(store, "TABLE public.total") == [(5,)]


def test_model_blocks_changes_to_its_columns(store, apply_toml):
    apply_toml(SPENDING)
    store.add_campaign("buyers", event_type="buy")
    # tests/test_declared_models.py trains a model that records this.
    store.fetch_rows("""
        INSERT INTO tb_private.models (kind, name, version, settings, figures, parameters)
        VALUES ('campaign', 'buyers', 1, '{"declared_features": {"spending": {"spend_30d": ""}}}', '{}', '{}');
        UPDATE tb_private.campaigns SET model_id = (SELECT model_id FROM tb_private.models)
    """)
    assert apply_toml(SPENDING.replace("7d", "1d")) == [("spending", "change", 2)]
    for text in ("[views]", SPENDING.replace('"buy"', '"view"')):
        with pytest.raises(DefinitionError, match="the model of buyers reads spend_30d"):
            apply_toml(text)
    assert store.drop_views("spending", force=True)[0].action == "drop"


def test_grants_survive_versions_and_only_owner_applies(spare_store, file):
    spare_store.load(EVENTS, time="time")
    spare_store.refresh(DAY)
    _, analyst_store = create_role(spare_store, "analyst")
    _, loader_store = create_role(spare_store, "loader")
    role, _ = create_role(spare_store, "none")
    spare_store.apply_definitions(file(SPENDING, "features.toml"))
    spare_store.fetch_rows(f"GRANT SELECT (spend_7d, spend_30d) ON tb_features.spending TO {role}")
    path = file(SPENDING.replace("7d", "1d"), "features.toml")
    with pytest.raises(DefinitionError, match="Only the store's owner"):
        loader_store.apply_definitions(path)
    spare_store.apply_definitions(path)
    for source in ("spending", f"spending_at('{DAY}')"):
        assert fetch_view(analyst_store, source)["u1",] == {"spend_1d": 10, "spend_30d": 15}
    query = "SELECT has_column_privilege(%s, 'tb_features.spending', unnest('{spend_1d,spend_30d}'::text[]), 'SELECT')"
    assert fetch_rows(spare_store, query, [role]) == [(False,), (True,)]


def test_apply_waits_for_reader_without_failing_others(store, apply_toml, caplog):
    apply_toml(SPENDING)
    caplog.set_level("INFO", "tbstore")
    query = "SELECT sum(spend_30d) FROM tb_features.spending"
    with ThreadPoolExecutor(1) as executor, store.open_connection() as reader:
        with reader.transaction():
            reader.execute(query)
            future = executor.submit(apply_toml, SPENDING.replace('"buy"', '"view"'))
            while "Waiting for queries" not in caplog.text:
                assert not future.done(), future.result()
                time.sleep(0.02)
            assert fetch_rows(store, query) == reader.execute(query).fetchall() == [(15,)]
        future.result()
    assert fetch_rows(store, query) == [(0,)]


def test_upgrade_regenerates_views(store, cli, apply_toml):
    apply_toml(SPENDING)
    store.fetch_rows("""
        CREATE VIEW public.total AS SELECT sum(spend_30d) FROM tb_features.spending;
        DROP FUNCTION tb_features.spending_at(date);
        UPDATE tb_private.view_definitions SET digest = 'earlier';
        UPDATE tb_private.sql_files SET digest = 'earlier' WHERE name ~ 'compiler'
    """)
    cli.run("db", "upgrade")
    assert fetch_view(store, f"spending_at('{DAY}')") == fetch_view(store, "spending") != {}
    assert fetch_rows(store, "SELECT total.sum, version FROM public.total, tb.feature_views") == [(15, 1)]


WRONG_FEATURES = [
    ('function = "count", event_type = "buys"', ".event_type", "Did you mean 'buy'"),
    ('function = "cuont"', ".function", "Did you mean 'count'"),
    ('function = "seconds_since_last"', ".function", "realtime = true"),
    ('function = "mode", column = "devise"', ".column", "Did you mean 'device'"),
    ('function = "mode"', ".column", 'column = "item"'),
    ('function = "sum", column = "device"', ".column", "--measure"),
    ('function = "count", window = "7d"', "", "Did you mean 'windows'"),
    ('function = "count", windows = ["0d"]', ".windows", 'such as "30d"'),
    ('function = "count", windows = ["4w"]', ".windows", 'such as "30d"'),
    ('function = "count", windows = ["6h"]', ".windows", "realtime = true"),
    ('function = "count", windows = ["99999d"]', ".windows", "36,500"),
    ('function = "count", windows = ["7d", "7d"]', "", "same window twice"),
    ('function = "count", windows = [30]', "", 'windows must be a list of one or more texts, such as ["30d"]'),
    ('function = "count", windows = []', "", "windows must be a list"),
    ('function = "count", offset = 30', "", 'offset must be text, such as "30d"'),
    ('function = "count", change = "no"', "", "change must be a boolean"),
    ('function = "count", change = true, offset = "7d"', "", "takes no offset"),
    ('function = "count", description = "\\u0000"', "", "description cannot contain a NUL"),
    ('function = "min", half_life = "7d"', ".half_life", "These functions do: count"),
    ('function = "top_k", column = "item", k = true', "", "k must be an integer"),
    ('function = "top_k", column = "item", k = 101', "", "from 1 to 100"),
    ('column = "value"', "", "set either function"),
    ('function = "count", expression = "1"', "", "takes no function"),
    ('expression = "x + 1"', ".expression", "cycle: x -> x"),
    ('expression = "event_7d"', ".expression", "Did you mean 'events_7d'"),
    ('expression = "value"', ".expression", "no column 'value'"),
    ('expression = "(select count(*) from tb.users)"', ".expression", "not supported"),
    ('expression = "1; drop table tb.users"', ".expression", "not one SQL expression"),
    ('expression = "sum(events_7d) over ()"', ".expression", "not supported"),
    ('expression = "as_of"', ".expression", "Subtract a date"),
    ('expression = "joined < as_of - 99999"', ".expression", "at most 36,500 days"),
    ('function = "count", where = "item in (select item from tb.items)"', ".where", "not supported"),
    ('function = "count", where = "true; select 1"', ".where", "not one SQL expression"),
    ('function = "count", where = "true) or (true"', ".where", "not one SQL expression"),
    ('function = "count", where = "random() < 0.5"', ".where", "not supported"),
    ('function = "count", where = "public.is_app(device)"', ".where", "not supported"),
    ('function = "count", where = "device = \'app"', ".where", "unclosed quote"),
    ('function = "count", where = \'device = "app"\'', ".where", "single quotes"),
    ('function = "count", where = "item = 5"', ".where", "Put it in quotes: '5'"),
    ('function = "count", where = "device"', ".where", "not a condition"),
]
ONE_FEATURE = 'features.x = { function = "count" }'
WRONG_VIEWS = [
    ('v.features = { a.expression = "b", b.expression = "a" }', "v.features.b.expression", "a -> b -> a"),
    ('v.features = { a = { function = "count", windows = "7d" }, a_7d.expression = "1" }', "v.features.a_7d", "Rename"),
    ('v.features.user_id.function = "count"', "v.features.user_id", "reserved"),
    ('v.features.Spend.function = "count"', "v.features.Spend", "lower-case"),
    ('v.features.x = "count"', "v.features.x", "expected a table"),
    ("v.features = {}", "v", "no features"),
    ("v = 1", "v", "expected a table"),
    (f'v = {{ realtime = "no", {ONE_FEATURE} }}', "v", "realtime must be a boolean"),
    (f'v = {{ entities = ["user", "devise"], {ONE_FEATURE} }}', "v.entities", "Did you mean 'device'"),
    (f'v = {{ entities = ["device"], {ONE_FEATURE} }}', "v.entities", 'must be ["user"]'),
    (f"user_stats.{ONE_FEATURE}", "user_stats", "built-in view"),
    (f"v_at.{ONE_FEATURE}", "v_at", "cannot end with _at"),
    (f"{'v' * 41}.{ONE_FEATURE}", "v" * 41, "up to 40"),
    (f'v.features.x = {{ function = "count", windows = {[f"{n}d" for n in range(1, 202)]} }}', "v.features.x", "200"),
]


def test_wrong_definitions_name_view_key_and_fix(loaded_store, file):
    features = '[views.v.features]\nevents = { function = "count", windows = ["7d"] }\n'
    cases = [(f"{features}x = {{ {keys} }}", f"v.features.x{key}", hint) for keys, key, hint in WRONG_FEATURES]
    cases += [(f"[views]\n{text}", key, hint) for text, key, hint in WRONG_VIEWS]
    for text, key, hint in cases:
        with pytest.raises(DefinitionError, match=f"^{re.escape(f'views.{key}: ')}.*{re.escape(hint)}"):
            loaded_store.apply_definitions(file(text, "wrong.toml"), dry_run=True)
    assert "is not TOML" in Cli(loaded_store.url).run_failing("apply", file("[views", "wrong.toml"))


def test_wrong_objects_and_limits_are_refused(store):
    view = ViewDefinition("v", {"x": FeatureDefinition(function="count")})
    store.fetch_rows("CREATE VIEW tb_features.v AS SELECT 1")
    for definitions, message in [
        (view, "another table or view of this name"),
        ([view, view], "two definitions"),
        ([{"v": {}}], "ViewDefinition objects"),
        (define_view("w", {1: COUNT}), "not a valid name"),
        ([define_view(f"v{number}", {"x": COUNT}) for number in range(51)], "at most 50"),
        (define_view("w", {"x": {"expression": "1" + " + 1" * 3000}}), "10,000 characters"),
        (define_view("w", {"x": {"expression": "1" + " + 1" * 2000}}), "nested too deeply"),
    ]:
        with pytest.raises(TbstoreError, match=message):
            store.apply_definitions(definitions)


def test_special_text_keywords_and_attributes(store):
    literal = "'" + SPECIAL_TEXT.replace("'", "''") + "'"
    features = {
        "from": {"function": "count", "where": f"order = {literal}", "description": SPECIAL_TEXT},
        "dollars": {"function": "count", "where": f'"order" = $x${SPECIAL_TEXT}$x$'},
        "like": {"function": "count", "where": r"order like '%100\%%'"},
        "group": {"function": "last", "column": "order"},
        "table": {"expression": f'"group" || {literal}'},
        "gold_events": {"function": "count", "where": "tier = 'gold'"},
        "allowance": {"expression": "case when consent and user.tier = 'gold' then credit * gold_events end"},
        "tenure": {"expression": "as_of - joined"},
        "is_new": {"expression": "joined > as_of - 56"},
    }
    store.apply_definitions(
        [
            define_view("select", features, description=SPECIAL_TEXT),
            define_view("user", {"end": COUNT}, ["user_id", "order"]),
        ]
    )
    store.load(EVENTS[:1].assign(time=subtract_days(2)), time="time", properties=["device", "order"], add=True)
    expected = {
        ("u1",): [2, 2, 2, SPECIAL_TEXT, SPECIAL_TEXT * 2, 2, 8, 60, False],
        ("u2",): [0, 0, 0, None, None, 0, None, None, None],
    }
    for source in ("select", f"select_at('{DAY}', now())"):
        assert_equal_rows(
            fetch_view(store, source), {key: dict(zip(features, expected[key], strict=True)) for key in expected}
        )
    earlier_row = fetch_view(store, f"select_at('{subtract_days(6)}')")["u1",]
    assert (earlier_row["allowance"], earlier_row["is_new"]) == (None, True)
    assert fetch_view(store, "user", ["user_id", "order"]) == {
        ("u1", SPECIAL_TEXT): {"end": 2},
        ("u1", "o2"): {"end": 1},
    }
    comments = "SELECT description FROM pg_description WHERE objoid = 'tb_features.select'::regclass"
    assert fetch_rows(store, comments).count((SPECIAL_TEXT,)) == 2


def make_null_safe(function):
    """Return `function` with None for a null argument, an argument outside its domain, or an overflow."""

    def call_function(*arguments):
        try:
            result = None if None in arguments else function(*arguments)
        except (ValueError, ArithmeticError):
            return None
        return None if result in (math.inf, -math.inf) else result

    return call_function


def compute_and(a, b):
    return False if a is False or b is False else None if None in (a, b) else True


def compute_or(a, b):
    return True if a or b else None if None in (a, b) else False


def drop_nulls(*values):
    return [value for value in values if value is not None]


NUMBERS = [None, 0, 1, -1, 2.5, -2.5, 7]
UNARY_REFERENCES = {
    "-a": lambda a: -a,
    "abs(a)": abs,
    "sign(a)": lambda a: (a > 0) - (a < 0),
    "floor(a)": math.floor,
    "ceil(a)": math.ceil,
    "round(a)": lambda a: math.copysign(math.floor(abs(a) + 0.5), a),
    "round(a / 3, 2)": lambda a: round(a / 3, 2),
    "sqrt(a)": math.sqrt,
    "ln(a)": math.log,
    "log(a)": math.log10,
    "exp(a)": math.exp,
    "a in (0, 2.5)": lambda a: a in (0, 2.5),
    "a not in (0, -1)": lambda a: a not in (0, -1),
    "a between -1 and 1": lambda a: -1 <= a <= 1,
    "a not between -1 and 1": lambda a: not -1 <= a <= 1,
    "not a > 0": lambda a: a <= 0,
    "(a > 0)::int": lambda a: int(a > 0),
    "7 / 2 * a::float": lambda a: 3.5 * a,
}
BINARY_REFERENCES = {
    "a + b": lambda a, b: a + b,
    "a - -b": lambda a, b: a + b,
    "a * b": lambda a, b: a * b,
    "a / b": lambda a, b: a / b,
    "a % b": math.fmod,
    "a ^ b": math.pow,
    "power(a, b)": math.pow,
    "log(a, b)": lambda a, b: math.log(b, a),
    "(a * 1e-200) * (b * 1e-200)": lambda a, b: 0,
    "(a * 1e200) * (b * 1e200)": lambda a, b: (a * 1e200) * (b * 1e200),
    "(a * 1e200) / (b * 1e-200)": lambda a, b: (a * 1e200) / (b * 1e-200),
    "(a * 1e-200) / (b * 1e200)": lambda a, b: 0 / b,
    "a = b": lambda a, b: a == b,
    "a <> b": lambda a, b: a != b,
    "a < b": lambda a, b: a < b,
    "a <= b": lambda a, b: a <= b,
    "a > b": lambda a, b: a > b,
    "a >= b": lambda a, b: a >= b,
}
NULLABLE_REFERENCES = {
    "a is null": lambda a, b: a is None,
    "a is not null": lambda a, b: a is not None,
    "a is distinct from b": lambda a, b: a != b,
    "a is not distinct from b": lambda a, b: a == b,
    "(a > 0) is not true": lambda a, b: a is None or a <= 0,
    "a > 0 and b > 0": lambda a, b: compute_and(*(None if x is None else x > 0 for x in (a, b))),
    "a > 0 or b > 0": lambda a, b: compute_or(*(None if x is None else x > 0 for x in (a, b))),
    "coalesce(a, b, 9)": lambda a, b: drop_nulls(a, b, 9)[0],
    "nullif(a, b)": lambda a, b: None if a == b else a,
    "greatest(a, b)": lambda a, b: max(drop_nulls(a, b), default=None),
    "least(a, b)": lambda a, b: min(drop_nulls(a, b), default=None),
    "case when a > 0 then b else -1 end": lambda a, b: b if a is not None and a > 0 else -1,
    "case a when 0 then b when 1 then 9 end": lambda a, b: {0: b, 1: 9}.get(a),
}
TEXT_REFERENCES = {
    "a || b": lambda a, b: a + b,
    "lower(a) || upper(b)": lambda a, b: a.lower() + b.upper(),
    "length(a) - length(b)": lambda a, b: len(a) - len(b),
    "(a like 'a_') = (b not like 'A%')": lambda a, b: (a == "ab") == (b != "Ab"),
    "(a ilike 'a%') = (b in ('', '%'))": lambda a, b: (a in ("ab", "Ab")) == (b in ("", "%")),
}
NUMBER_REFERENCES = (
    {text: lambda a, b, function=function: make_null_safe(function)(a) for text, function in UNARY_REFERENCES.items()}
    | {text: make_null_safe(function) for text, function in BINARY_REFERENCES.items()}
    | NULLABLE_REFERENCES
)


@pytest.mark.parametrize(
    ("data_type", "values", "references"),
    [
        ("float8", NUMBERS, NUMBER_REFERENCES),
        ("bigint", [None, 0, 1, -1, -3, 7], NUMBER_REFERENCES),
        ("text", [None, "", "ab", "Ab", "%"], {text: make_null_safe(f) for text, f in TEXT_REFERENCES.items()}),
    ],
)
def test_operators_equal_python(loaded_store, data_type, values, references):
    terms = [compile_expression(text, lambda name: Term(name, data_type)) for text in references]
    select_list = ", ".join(term.sql.replace("%", "%%") for term in terms)
    operands = f"unnest(%(values)s::text[]::{data_type}[])"
    query = f"SELECT a, b, {select_list} FROM {operands} AS a, {operands} AS b"
    rows = fetch_rows(loaded_store, query, {"values": [None if value is None else str(value) for value in values]})
    assert_equal_rows(
        {(a, b): dict(zip(references, results, strict=True)) for a, b, *results in rows},
        {(a, b): {text: function(a, b) for text, function in references.items()} for a in values for b in values},
    )
