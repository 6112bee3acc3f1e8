"""Loading and building graphs, loading ads, and mapping queries to keywords."""

import pandas as pd
import pytest
from keyword_support import load_rows
from support import fetch_rows, subtract_days

from tbstore.keywords.inventory.matching import KeywordMatcher

GRAPH_QUERY = "SELECT context, keyword FROM tb.keyword_graph"
VOCABULARY = [
    *("visas", "transit-visas", "air-travel", "new-york", "york", "cafés", "cities", "bus"),
    *("c", "c++", "bed-and-breakfast", "the", "movies"),
    *("東京 ホテル", "バス", "京都", "茶"),
]


@pytest.mark.parametrize(
    ("query", "keyword"),
    [
        ("Do I need a VISA?", "visas"),
        ("A transit visa, or not", "transit-visas"),
        ("travel by air", "air-travel"),
        ("in transit, with a visa, to York", "transit-visas"),
        ("New York's parks", "new-york"),
        ("best cafe", "cafés"),
        ("which city", "cities"),
        ("night buses", "bus"),
        ("a movie", "movies"),
        ("learn C++", "c++"),
        ("bed & breakfast", "bed-and-breakfast"),
        ("東京の安いホテル", "東京 ホテル"),
        ("夜行ﾊﾞｽ", "バス"),
        ("买绿茶", "茶"),
        ("パス", None),
        ("北京と首都", None),
        ("the transit of Venus", None),
        ("", None),
        ("\0%'", None),
    ],
)
def test_query_matches_most_specific_keyword(query, keyword):
    assert KeywordMatcher(VOCABULARY).match_query(query) == keyword


def test_linked_question_titles_match_same_tag(store, cli, data_set):
    directory = data_set("stackexchange_travel")
    cli.run("keywords", "load-vocabulary", directory / "Tags.csv.gz", "--keyword", "TagName")
    posts = pd.read_csv(directory / "Posts.csv.gz", usecols=["Id", "Title"]).dropna()
    tags = pd.Series(store.match_keywords(posts["Title"]), posts["Id"])
    links = pd.read_csv(directory / "PostLinks.csv.gz")
    post_tags, related_tags = (links[column].map(tags) for column in ("PostId", "RelatedPostId"))
    random_match_rate = (post_tags.value_counts(normalize=True) * related_tags.value_counts(normalize=True)).sum()
    assert tags.notna().mean() > 0.85
    assert (post_tags == related_tags)[post_tags.notna() & related_tags.notna()].mean() > 10 * random_match_rate


def test_match_file_appends_keyword_column(cli, tmp_path):
    assert "load-vocabulary" in cli.run_failing("keywords", "match", "lamps")
    (tmp_path / "words.csv").write_text("Keyword,note\ngarden lamp,\nlamp,\n")
    (tmp_path / "log.csv").write_text("user,text\n007,lamps for my garden\n8,rugs\n9,\n")
    cli.run("keywords", "load-vocabulary", tmp_path / "words.csv")
    assert cli.run_json("keywords", "match", "Lamps") == [{"query": "Lamps", "keyword": "lamp"}]
    result = cli.run("keywords", "match", "--file", tmp_path / "log.csv", "--query", "text", "--format", "csv")
    assert result.stdout == "user,text,keyword\n007,lamps for my garden,garden lamp\n8,rugs,\n9,,\n"


def test_load_graph_replaces_atomically(store, cli, tmp_path):
    path = tmp_path / "graph.csv"
    path.write_text("context,keyword\nold,older\n")
    cli.run("keywords", "load-graph", path)
    path.write_text('from,to\n007 ,"it\'s ""x"", 5%"\n007,"it\'s ""x"", 5%"\nsame,same\n')
    assert "--context" in cli.run_failing("keywords", "load-graph", path)
    assert "1 edge" in cli.run("keywords", "load-graph", path, "--context", "from", "--keyword", "to").stdout
    path.write_text("context,keyword\na,b\nc,\n")
    assert "row 2" in cli.run_failing("keywords", "load-graph", path)
    assert fetch_rows(store, GRAPH_QUERY) == [("007", 'it\'s "x", 5%')]
    path.write_text("context,keyword\n")
    cli.run("keywords", "load-graph", path)
    assert fetch_rows(store, GRAPH_QUERY) == []


def test_load_ads_validates_increments(store, cli, tmp_path):
    path = tmp_path / "ads.csv"
    path.write_text("ad,keyword,increment\n01,lamp,0.25\n01,rug,-0.1\n01,lamp,.25\n")
    cli.run("keywords", "load-ads", path)
    for line, expected_message in (
        ("01,rug,much", "'much' is not a number"),
        ("01,rug,inf", "number"),
        ("01,lamp,2", "second"),
    ):
        path.write_text(f"ad,keyword,increment\n01,lamp,1\n{line}\n")
        assert expected_message in cli.run_failing("keywords", "load-ads", path)
    assert fetch_rows(store, "SELECT * FROM tb.keyword_ads ORDER BY 2") == [("01", "lamp", 0.25), ("01", "rug", -0.1)]


def test_build_graph_from_words_and_searches(store, cli, tmp_path):
    user_days_by_keywords = {
        ("snorkel", "diving"): [(f"diver{n}", 1) for n in range(6)],
        ("diving",): [(f"swimmer{n}", 2) for n in range(4)],
        ("my own name", "diving"): [("loner", day) for day in range(1, 9)],  # Too few users.
        ("tea", "news"): [(f"drinker{n}", 1) for n in range(6)],  # Low lift, because "news" is frequent.
        ("news",): [(f"reader{n}", 3) for n in range(100)],
        ("cheap garden lamps",): [("ann", 1)],
        ("garden lamp",): [("ann", 2)],
    }
    rows = [
        (user, "search", keyword, subtract_days(day))
        for keywords, user_days in user_days_by_keywords.items()
        for user, day in user_days
        for keyword in keywords
    ]
    load_rows(store, tmp_path, rows)
    store.set_keyword_events("search", "search")
    word_edges = [("cheap garden lamps", "garden lamp")]
    cli.run("keywords", "build-graph")
    assert sorted(fetch_rows(store, GRAPH_QUERY)) == [*word_edges, ("snorkel", "diving")]
    for option in (["--no-searches"], ["--as-of", subtract_days(1)], ["--as-of", subtract_days(500)]):
        cli.run("keywords", "build-graph", *option)
        assert fetch_rows(store, GRAPH_QUERY) == word_edges


@pytest.mark.parametrize("searches", [True, False])
def test_erasure_deletes_built_edges(store, tmp_path, searches):
    keywords = {"sam": "sam smith lamp", "ann": "lamp", "bob": "red lamp"}
    load_rows(store, tmp_path, [(user, "search", keyword, subtract_days(1)) for user, keyword in keywords.items()])
    store.set_keyword_events("search", "search")
    assert store.build_keyword_graph(searches=searches) == 2
    store.erase(["sam"])
    assert fetch_rows(store, GRAPH_QUERY) == [("red lamp", "lamp")]
    assert store.match_keywords("sam smith lamp") == ["lamp"]
    assert fetch_rows(store, "SELECT context FROM tb_private.keyword_edges") == [("red lamp",)]
