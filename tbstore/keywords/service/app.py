"""The ASGI application: cookie updates over HTTP, and the page where users view and edit their profile."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

import jinja2
from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tbstore.errors import TbstoreError
from tbstore.keywords.client import Event, ProfileClient
from tbstore.keywords.cookie.state import LIFETIME_SECONDS

COOKIE_NAME = "tb_profile"
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
DEFAULT_PORTS = {"http": 80, "https": 443}
MAX_BODY_BYTES = 64_000
SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a browser hides the origin of the page's own forms.
    "X-Content-Type-Options": "nosniff",
}
_RAW_SECURITY_HEADERS = Headers(SECURITY_HEADERS).raw
# FastAPI would otherwise send requests and errors to any OpenTelemetry exporter in the process.
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)


class _EventBody(BaseModel, extra="forbid"):
    kind: Literal["search", "impression", "click"]
    keyword: str | list[str] | None = None
    query: str | None = None


def normalize_origin(origin: str) -> str:
    """Return `origin` as a browser sends it: in lower case, with no default port and no trailing slash."""
    try:
        url = urlsplit(origin.lower())
        has_default_port = url.port == DEFAULT_PORTS[url.scheme]
        if url.hostname and url.path in ("", "/") and not (url.query or url.username):
            host = url.netloc.rpartition(":")[0] if has_default_port else url.netloc
            return f"{url.scheme}://{host}"
    except (KeyError, ValueError):
        pass
    raise TbstoreError(f"--origin is {origin!r}, but must be a scheme and a host, such as https://shop.example.")


def _find_origin_error(request: Request, origin: str | None) -> str | None:
    """Return an error message if `request` has an unexpected Host header or is cross-origin, and otherwise None."""
    host = request.headers.get("host", "").lower()
    # Prevents DNS rebinding, with which another site could read the responses.
    if request.url.hostname not in LOOPBACK_HOSTS and host != urlsplit(origin or "").netloc:
        return "The Host header does not match this service's --origin."
    expected_origin = origin or f"http://{host}"
    is_cross_origin = request.headers.get("origin", expected_origin) != expected_origin
    is_cross_origin |= request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_navigation = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
    return "Other sites cannot use this profile." if is_cross_origin and not is_navigation else None


def _create_security_middleware(app: ASGIApp, origin: str | None) -> ASGIApp:
    """Wrap `app` to reject cross-origin requests and to add SECURITY_HEADERS.

    This is plain ASGI, because FastAPI's HTTP middleware costs more than a cookie update.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_RAW_SECURITY_HEADERS]
            await send(message)

        error_message = _find_origin_error(Request(scope), origin) if scope["type"] == "http" else None
        handler = PlainTextResponse(error_message, 403) if error_message else app
        await handler(scope, receive, send_with_headers)

    return handle_request


async def _read_body(request: Request) -> bytes:
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"A request body can have at most {MAX_BODY_BYTES:,} bytes.")
    except ClientDisconnect:  # It would otherwise be logged.
        raise HTTPException(400) from None
    return body


def _apply_action(client: ProfileClient, cookie: str | None, action: str, keyword: str, now: datetime) -> str:
    """Apply one of the profile page's actions, and return the new cookie."""
    match action:
        case "remove":
            return client.remove(cookie, keyword, now)
        case "allow":
            return client.allow(cookie, keyword, now)
        case "add":
            return client.add(cookie, client.matcher.match_query(keyword) or "", now)
        case "purge":
            return client.purge(cookie, now)
        case "opt-out" | "opt-in":
            return client.purge(cookie, now, opt_out=action == "opt-out")
    raise TbstoreError("The action must be remove, allow, add, purge, opt-out or opt-in.")


def create_app(get_client: Callable[[], ProfileClient], origin: str | None = None) -> FastAPI:
    """Create the application. `origin` is its public URL. Without one, it accepts only loopback host names."""
    origin = origin and normalize_origin(origin)
    is_https = bool(origin and origin.startswith("https:"))
    # The prefix stops a sibling subdomain from setting the cookie.
    cookie_name = f"__Host-{COOKIE_NAME}" if is_https else COOKIE_NAME
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tbstore.keywords.service"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    app.add_middleware(_create_security_middleware, origin)

    def attach_cookie(response: Response, cookie: str) -> Response:
        response.set_cookie(
            cookie_name, cookie, max_age=LIFETIME_SECONDS, secure=is_https, httponly=True, samesite="lax"
        )
        return response

    def render_page(request: Request, error_message: str = "") -> Response:
        contents = get_client().contents(request.cookies.get(cookie_name), datetime.now(UTC))
        html = templates.get_template("profile.html").render(contents._asdict(), error_message=error_message)
        return HTMLResponse(html, 400 if error_message else 200)

    @app.post("/events")
    async def record_event(request: Request) -> Response:
        try:
            body = _EventBody.model_validate_json(await _read_body(request))
        except ValidationError as error:
            raise HTTPException(422, error.errors(include_input=False, include_url=False)) from None
        if (body.keyword is None) == (body.query is None):
            raise HTTPException(422, "Exactly one of keyword and query is required.")
        client = get_client()
        keyword = body.keyword if body.query is None else client.matcher.match_query(body.query)
        update = client.update(request.cookies.get(cookie_name), Event(body.kind, keyword or ()), datetime.now(UTC))
        response = JSONResponse({"keyword": keyword, "profile": update.profile, "increments": update.increments})
        return attach_cookie(response, update.cookie)

    @app.get("/profile")
    async def get_profile(request: Request) -> Response:
        contents = get_client().contents(request.cookies.get(cookie_name), datetime.now(UTC))
        return JSONResponse(contents._asdict() | {"keywords": [entry._asdict() for entry in contents.keywords]})

    @app.get("/")
    async def get_page(request: Request) -> Response:
        return render_page(request)

    @app.get("/profile.css")
    async def get_stylesheet() -> Response:
        return Response(templates.get_template("profile.css").render(), media_type="text/css")

    @app.post("/edit")
    async def edit_profile(request: Request) -> Response:
        body = await _read_body(request)
        form = dict(parse_qsl(body.decode(errors="replace")))
        # The page's buttons percent-encode a keyword, because form submission would normalize its line breaks.
        keyword = form.get("keyword") or unquote(form.get("quoted", ""))
        cookie = request.cookies.get(cookie_name)
        try:
            new_cookie = _apply_action(get_client(), cookie, form.get("action", ""), keyword, datetime.now(UTC))
        except TbstoreError as error:
            return render_page(request, str(error))
        return attach_cookie(RedirectResponse("./", 303), new_cookie)

    return app
