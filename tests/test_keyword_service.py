"""`tbstore keywords serve` as a real process on loopback, with an HTTP client and with Chromium."""

import asyncio
import functools
import http.server
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx
import pandas as pd
import pytest
from keyword_support import KEY, NOW, load_rows, make_client, record_searches
from playwright.sync_api import expect, sync_playwright
from support import Cli, fetch_rows, subtract_days

from tbstore.keywords.defaults import KEYS_VARIABLE
from tbstore.keywords.service.app import create_app
from tbstore.keywords.service.server import ClientProvider

pytestmark = pytest.mark.xdist_group("keyword_service")
MARKUP = '<script>document.title = "run"</script> & 50%\n+ more'
FILLER_KEYWORDS = [f"filler {number}" for number in range(300)]


@pytest.fixture(scope="module")
def trained_store(new_store, tmp_path_factory):
    with new_store() as store:
        rows = [("ann", kind, "diving", subtract_days(day)) for kind in ("search", "click") for day in (1, 2)]
        load_rows(store, tmp_path_factory.mktemp("service"), rows)
        store.load_keywords(pd.DataFrame({"keyword": ["garden lamp", "rug", "tea", MARKUP, *FILLER_KEYWORDS]}))
        store.train_keywords("search", "click")
        yield store


@contextmanager
def run_server(store):
    """Start the server, and yield its URL and a list that receives its first line and, on exit, its other output."""
    command = [sys.executable, "-m", "tbstore", "--db", store.url, "keywords", "serve", "--port", "0", "--size", "3"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {KEYS_VARIABLE: KEY}, **pipes) as process:
        output = [process.stdout.readline()]
        try:
            yield re.fullmatch(r"Serving keyword profiles at (http://127\.0\.0\.1:\d+)/\n", output[0])[1], output
        finally:
            process.send_signal(signal.SIGINT)
            output.append(process.communicate()[0])


@pytest.fixture(scope="module")
def server_url(trained_store):
    with run_server(trained_store) as (url, _):
        yield url


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as chromium_browser:
        yield chromium_browser


@pytest.fixture
def page(browser, server_url):
    with browser.new_context() as context:
        new_page = context.new_page()
        new_page.goto(server_url)
        yield new_page


def post_searches(page, *keywords):
    script = "body => fetch('events', {method: 'POST', body: JSON.stringify(body)}).then(response => response.json())"
    responses = [page.evaluate(script, {"kind": "search", "keyword": keyword}) for keyword in keywords]
    page.reload()
    return responses[-1]


def assert_section_lists(page, section, keywords):
    expect(page.locator(f"#{section} bdi")).to_have_text(keywords)


def click_button(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).click()


def test_profile_page_edit_purge_and_opt_out(page):
    expect(page.get_by_text("Your profile is empty.")).to_be_visible()
    post_searches(page, "tea", "rug", "rug", MARKUP, MARKUP, "diving", "diving")
    assert_section_lists(page, "profile", ["diving", MARKUP, "rug"])
    assert_section_lists(page, "cache", ["tea"])
    assert (page.title(), page.evaluate("document.cookie")) == ("Your ad profile", "")

    click_button(page, "Remove <script>")
    post_searches(page, MARKUP)
    assert_section_lists(page, "profile", ["diving", "rug", "tea"])
    assert_section_lists(page, "removed", [MARKUP])

    for words in ("submarines", "Lamps for the garden"):
        page.get_by_label("Add an interest").fill(words)
        click_button(page, "Add")
        expect(page.get_by_role("alert")).to_have_count(int(words == "submarines"))
    assert_section_lists(page, "profile", ["garden lamp", "diving", "rug"])

    click_button(page, "Delete my history")
    assert post_searches(page, MARKUP, "tea")["profile"] == ["tea"]
    click_button(page, "Opt out")
    assert post_searches(page, "tea", "tea") == {"keyword": "tea", "profile": [], "increments": {}}
    click_button(page, "Opt in")
    assert_section_lists(page, "profile", [])
    click_button(page, "Allow <script>")
    assert post_searches(page, MARKUP)["profile"] == [MARKUP]


def test_chromium_accepts_full_cookie(page):
    post_searches(page, FILLER_KEYWORDS)
    [cookie] = page.context.cookies()
    assert 3900 < len(cookie["name"] + cookie["value"]) <= 4096
    assert page.locator("bdi").count() > 200


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])  # Another site, and the same site on another port.
def test_cross_origin_requests_are_rejected(page, server_url, tmp_path, host):
    post_searches(page, "rug")
    before = page.context.cookies()
    (tmp_path / "index.html").write_text(
        f'<iframe src="{server_url}"></iframe><a href="{server_url}">My profile</a>'
        f'<form method="post" action="{server_url}/edit"><button name="action" value="purge">Go</button></form>'
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as other_server:
        threading.Thread(target=other_server.serve_forever, args=[0.05]).start()
        try:
            other_origin = f"http://{host}:{other_server.server_port}"
            page.goto(other_origin)
            assert "rug" not in page.frames[1].content()
            fetch_script = (
                "([url, options]) => fetch(url, {credentials: 'include', ...options}).then(r => r.text(), () => '')"
            )
            post_options = {"method": "POST", "mode": "no-cors", "body": '{"kind": "search", "keyword": "tea"}'}
            assert page.evaluate(fetch_script, [f"{server_url}/profile", {}]) == ""
            assert page.evaluate(fetch_script, [f"{server_url}/events", post_options]) == ""
            click_button(page, "Go")
            expect(page.get_by_text("Other sites cannot")).to_be_visible()
            assert page.context.cookies() == before

            page.goto(other_origin)
            page.get_by_text("My profile").click()
            assert_section_lists(page, "profile", ["rug"])
        finally:
            other_server.shutdown()


def dump_tables(store):
    tables = fetch_rows(
        store,
        "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'm') "
        "AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema', 'citus')",
    )
    return {
        name: fetch_rows(store, f"SELECT stored_row::text FROM {name} AS stored_row ORDER BY 1") for (name,) in tables
    }


def test_server_stores_and_logs_no_user_data(trained_store):
    before = dump_tables(trained_store)
    assert before["tb_private.keyword_vocabulary"]
    with run_server(trained_store) as (url, output), httpx.Client(base_url=url, trust_env=False) as http_client:
        for _ in range(2):
            response = http_client.post("/events", json={"kind": "search", "query": "Diving with my secret illness"})
        assert response.json() == {"keyword": "diving", "profile": ["diving"], "increments": {"diving": 1.0}}
        assert http_client.get("/profile").json()["keywords"][0]["searches"] == 2
        assert http_client.post("/edit", data={"action": "remove", "keyword": "rug"}).status_code == 303
        assert http_client.get("/secret?q=illness").status_code == 404
        for body in (b"\xff secret", b'{"kind": "secret"}', b'{"kind": "click"}', b'{"query": "\\ud800"}'):
            assert http_client.post("/events", content=body).status_code == 422
        assert http_client.post("/events", content=b" " * 100_000).status_code == 413
        assert http_client.post("/edit", content=b"\xff").status_code == 400
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as incomplete_request:
            incomplete_request.sendall(b"POST /events HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 99\r\n\r\nsecret")

        http_client.cookies.clear()
        assert http_client.get("/profile").json()["keywords"] == []
    assert output[1] == "Stopped.\n"
    assert dump_tables(trained_store) == before


def test_https_origin_sets_secure_cookie_and_checks_host():
    client = make_client(["tea"])
    app = create_app(lambda: client, "https://Shop.example:443/")
    event = {"kind": "search", "keyword": "tea"}

    def post_event(headers):
        # The transport is in-process. It runs in a thread, because Playwright may be running this thread's event loop.
        browser = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://shop.example")
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, browser.post("/events", json=event, headers=headers)).result()

    header = post_event({"Origin": "https://shop.example"}).headers["set-cookie"]
    assert header.startswith("__Host-tb_profile=2.")
    assert {"Secure", "HttpOnly", "SameSite=lax"} <= set(header.split("; "))
    for headers in ({"Origin": "https://other.example"}, {"Origin": "null"}, {"Host": "other.example"}):
        response = post_event(headers)
        assert (response.status_code, response.headers.get("set-cookie")) == (403, None)


def test_client_reloads_and_survives_missing_model(new_store, trained_store):
    with new_store(trained_store) as store:
        client_provider = ClientProvider(store.database, keys=KEY)
        initial_client = client_provider()
        cookie = record_searches(initial_client, "tea", "kites")
        client_provider.reload_if_changed()
        assert client_provider() is initial_client
        store.load_keywords(pd.DataFrame({"keyword": ["tea", "kites"]}))
        client_provider.reload_if_changed()
        cookie = record_searches(client_provider(), "kites", cookie=cookie)
        store.set_keyword_events(click_event="search")
        client_provider.reload_if_changed()
        assert [row.keyword for row in client_provider().contents(cookie, NOW).keywords] == ["kites", "tea"]


def test_serve_rejects_invalid_configuration(trained_store, server_url, monkeypatch):
    cli = Cli(trained_store.url)
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    assert "no default" in cli.run_failing("keywords", "serve")
    monkeypatch.setenv(KEYS_VARIABLE, cli.run("keywords", "new-key").stdout)
    assert "--origin" in cli.run_failing("keywords", "serve", "--host", "shop.example")
    assert "scheme and a host" in cli.run_failing("keywords", "serve", "--origin", "shop.example")
    assert "Lower --size" in cli.run_failing("keywords", "serve", "--cache", 500)
    assert "another --port" in cli.run_failing("keywords", "serve", "--port", urlsplit(server_url).port)
