"""Run the examples in the docs, and check the generated references and the links."""

import contextlib
import csv
import hashlib
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from support import Cli, fetch_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER_PATTERN = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
# Their numbers depend on the model, and so vary with the versions of XGBoost and BLAS.
MODEL_COMMANDS = {"train", "audience", "lift"}

pytestmark = pytest.mark.xdist_group("docs")


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def read_code_blocks(page, language):
    return [code for name, code in CODE_BLOCK_PATTERN.findall(read_page(page)) if name == language]


def read_recipe(page, heading):
    """Return the first code block after the section title that starts with `heading`."""
    return CODE_BLOCK_PATTERN.search(read_page(page).split(f"\n## {heading}")[1])[2]


def parse_commands(script):
    """Return each command's words. A command continues after a backslash, or on an indented line."""
    return [shlex.split(line, comments=True) for line in re.split(r"\n(?! )", script.replace("\\\n", "").strip())]


def run_script(store, script):
    """Run the commands of `script` in the working directory, and return their combined output."""
    output = ""
    for command in parse_commands(script):
        program, *arguments = (
            str(path) for word in command for path in (sorted(Path().glob(word)) if "*.csv" in word else [word])
        )
        if program == "tbstore":
            output += Cli(store.url).run(*arguments).output
        else:
            subprocess.run([program, *arguments], check=True)
    return output


def normalize_lines(text, *, mask_numbers):
    if mask_numbers:
        text = NUMBER_PATTERN.sub("0", re.sub("--+", "-", text))
    return [" ".join(line.split()) for line in text.splitlines()]


def load_events(store, rows):
    """Load (user_id, event_type, item, time, value) `rows`, and publish 2011-12-01."""
    store.load(pd.DataFrame(rows, columns=["user_id", "event_type", "item", "time", "value"]))
    store.refresh("2011-12-01")


@pytest.fixture(scope="module")
def tutorial_store(new_store, data_set, tmp_path_factory):
    """The store after the tutorial. Its `steps` are (script, actual output, documented output)."""
    with new_store() as store, contextlib.chdir(tmp_path_factory.mktemp("tutorial")):
        Path("by-day").mkdir()
        for path in (data_set("online_retail") / "by-day").iterdir():
            Path("by-day", path.name).symlink_to(path.resolve())
        # The salt determines the holdout. With a random one, 5% of runs would report a lift.
        store.fetch_rows("UPDATE tb_private.settings SET salt = %s", [bytes(16)])
        store.steps = []
        for language, code in CODE_BLOCK_PATTERN.findall(read_page("docs/tutorial.md")):
            if language == "sh":
                script = code
                output = run_script(store, script)
            elif language == "toml":
                Path("features.toml").write_text(code)
            elif language == "text":
                store.steps.append((script, output, code))
        yield store


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs" / "generate.py"))


def test_tutorial_output_is_current(tutorial_store):
    for script, output, documented_output in tutorial_store.steps:
        mask_numbers = parse_commands(script)[-1][1] in MODEL_COMMANDS
        actual_lines = normalize_lines(output, mask_numbers=mask_numbers)
        for line in normalize_lines(documented_output, mask_numbers=mask_numbers):
            assert line in actual_lines, output


def test_tutorial_model_predates_lift_window(tutorial_store):
    [(settings, metrics)] = fetch_rows(tutorial_store, "SELECT settings, figures FROM tb.models WHERE name = 'hearts'")
    assert settings["trained_before"] == "2011-12-01"
    assert metrics["auc"] > metrics["baseline_auc"] > 0.75
    assert f"{metrics['auc']:.2f}" == "0.87"
    lift = tutorial_store.lift(1)
    assert str(lift.first_day) == "2011-12-01"
    assert lift.users + lift.holdout_users == 1000
    assert lift.low < 0 < lift.high
    assert fetch_rows(tutorial_store, "SELECT count(*) FROM tb.scores") == [(4331,)]


def test_readme_commands_are_in_tutorial():
    tutorial_commands = parse_commands("".join(read_code_blocks("docs/tutorial.md", "sh")))
    for command in parse_commands(read_code_blocks("README.md", "sh")[1]):
        assert command in tutorial_commands


@pytest.mark.parametrize("page", [page.name for page in PAGES if read_code_blocks(page, "sql")])
def test_sql_examples_return_rows(tutorial_store, page):
    for query in filter(str.strip, "".join(read_code_blocks(f"docs/{page}", "sql")).split(";")):
        assert fetch_rows(tutorial_store, query) or "'cart'" in query, query  # Online Retail has no carts.


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/targeting.md"])
def test_python_examples_run(tutorial_store, monkeypatch, page):
    monkeypatch.setenv("TBSTORE_DB", tutorial_store.url)
    exec("".join(read_code_blocks(page, "python")), {})


def test_declared_feature_examples_run(store, monkeypatch, tmp_path):
    page = "docs/declared-features.md"
    events = {"user_id": "u1", "item": "tea", "time": "2011-11-30", "value": 6, "device": "app", "store": "east"}
    events |= {"event_type": ["purchase", "purchase", "view"], "order_id": ["o1", "o2", None]}
    store.load(pd.DataFrame(events), properties=["order_id", "device", "store"])
    store.refresh("2011-12-01")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TBSTORE_DB", store.url)
    Path("features.toml").write_text(read_code_blocks(page, "toml")[0])
    run_script(store, read_code_blocks(page, "sh")[0])
    exec(read_code_blocks(page, "python")[0], {})
    assert fetch_rows(store, "SELECT basket_size_30d, units_7d FROM tb_features.spending, tb_features.sales") == [
        (6, 2)
    ]


def test_audience_example_exports_ranked_users(tutorial_store, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_script(tutorial_store, read_code_blocks("docs/audiences.md", "sh")[0])
    scores = [float(row["score"]) for row in csv.DictReader(Path("hearts.csv").read_text().splitlines())]
    assert 300 < len(scores) < 400
    assert scores == sorted(scores, reverse=True)


def test_email_recipe_normalizes_before_hashing(tutorial_store, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tutorial_store.fetch_rows(
        "CREATE TABLE public.customers (id, email, consent) AS VALUES "
        "(14911, ' Ann@Example.com\u00a0', true), (14096, E'\\tbob@example.net\\r\\n', true), "
        "(16764, 'cy@example.com', false), (16549, ' ', true), (13263, null, true)"
    )
    run_script(tutorial_store, read_recipe("docs/audiences.md", "Exporting hashed email"))
    rows = csv.DictReader(Path("upload.csv").read_text().splitlines())
    assert {row["user_id"]: row["email_sha256"] for row in rows} == {
        "14911": hashlib.sha256(b"ann@example.com").hexdigest(),
        "14096": hashlib.sha256(b"bob@example.net").hexdigest(),
    }


@pytest.fixture(scope="module")
def recipe_store(new_store):
    """Users are named after the case that they cover."""
    with new_store() as store:
        load_events(
            store,
            [
                ("cart_only", "cart", "tea", "2011-11-30 10:00", 500),
                ("bought_other_item", "cart", "tea", "2011-11-29 10:00", 500),
                ("bought_other_item", "purchase", "soap", "2011-11-29 11:00", 1),
                ("bought_before_cart", "purchase", "tea", "2011-11-28 09:00", 2),
                ("bought_before_cart", "cart", "tea", "2011-11-28 10:00", 500),
                ("bought_after_cart", "cart", "tea", "2011-11-27 10:00", 500),
                ("bought_after_cart", "purchase", "tea", "2011-11-27 11:00", 3),
                ("bought_after_refresh", "cart", "tea", "2011-11-30 10:00", 500),
                ("bought_after_refresh", "purchase", "tea", "2011-12-01 10:00", 4),
                ("expired_cart", "cart", "tea", "2011-11-23 10:00", 500),
                ("returned", "purchase", "tea", "2011-11-20 10:00", 9),
                ("returned", "return", "tea", "2011-11-21 10:00", -4),
                ("lapsed_buyer", "cart", "tea", "2011-08-01 10:00", 500),
                ("lapsed_buyer", "purchase", "tea", "2011-08-01 11:00", 7),
                ("lapsed_visitor", "cart", "tea", "2011-08-01 10:00", 500),
            ],
        )
        yield store


@pytest.mark.parametrize(
    ("heading", "expected_users"),
    [
        ("Abandoned carts", ["cart_only", "bought_other_item", "bought_before_cart"]),
        ("Buyers with no returns", ["bought_other_item", "bought_before_cart", "bought_after_cart"]),
        ("Churned customers", ["lapsed_buyer"]),
        ("Top spenders", ["returned", "bought_after_cart", "bought_before_cart", "bought_other_item"]),
    ],
)
def test_cookbook_recipe_selects_expected_users(recipe_store, heading, expected_users):
    rows = fetch_rows(recipe_store, read_recipe("docs/cookbook.md", heading))
    assert [row[0] for row in rows] == expected_users


def test_generated_references_are_current(generator, recipe_store):
    assert read_page("docs/commands.md") == generator["build_command_reference"]()
    assert read_page("docs/sql-reference.md") == generator["build_sql_reference"](recipe_store)
    assert read_page("docs/python-reference.md") == generator["build_python_reference"]()


def test_store_parameters_are_documented(generator):
    for name, method in generator["list_store_methods"]().items():
        docstring = generator["parse_docstring"](method)
        descriptions = generator["get_parameter_descriptions"](docstring)
        assert docstring.short_description, name
        assert list(descriptions) == [parameter.name for parameter in generator["list_parameters"](method)], name
        assert all(descriptions.values()), name


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", read_page(page)), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_page(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {path}#{anchor}"
