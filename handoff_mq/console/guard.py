"""Decides who may use the console, before any page sees the request."""

import hmac
import re
import time
from collections.abc import Sequence
from ipaddress import ip_address
from urllib.parse import quote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handoff_mq.console.views import ROLE, Clearance, explain, form, render, root
from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.records import stored
from handoff_mq.records.cells import Cell, board
from handoff_mq.records.names import new_id
from handoff_mq.store import notes
from handoff_mq.store.repository import CurrentRepository

_SESSION_SECONDS = 12 * 3600
_SIGNED_OUT = board(stored.SIGNED_OUT_CELL)
_COOKIE = "handoff_mq_console"
_OWN_PAGE = re.compile(r"/(?!sign-)[a-z]")
"""Where a sign-in may lead. `//` would be another site."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""


def _is_cross_site(request: Request) -> bool:
    """Whether another site made the request. A plain link, as from an alert, does not count."""
    headers = request.headers
    if "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host"):
        return True
    is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link


class Sessions:
    """Checks tokens, and the cookies that stand for them.

    A cookie is its id, its end, and a signature of both by its token. So any of an application's
    processes can check one.
    """

    def __init__(
        self, repository: CurrentRepository, token: str | None, read_only_token: str | None
    ) -> None:
        if token and token == read_only_token:
            raise ConfigError("the console's read-only token must differ from its token")
        self._repository = repository
        given = {Clearance.OPERATOR: token, Clearance.READER: read_only_token}
        self._tokens = {role: text.encode() for role, text in given.items() if text}

    @property
    def are_needed(self) -> bool:
        return bool(self._tokens)

    def role_of_token(self, given: bytes) -> Clearance | None:
        matches = [r for r, token in self._tokens.items() if hmac.compare_digest(given, token)]
        return matches[0] if matches else None

    def begin(self, role: Clearance) -> str:
        return self._signed(role, f"{new_id()}.{int(time.time()) + _SESSION_SECONDS}")

    async def role_of_cookie(self, cookie: str) -> Clearance | None:
        if (role := self._signer(cookie)) is None:
            return None
        session_id, end, _ = cookie.split(".")
        is_over = time.time() >= int(end) or await self._repository().rows([session_id])
        return None if is_over else role

    async def end(self, cookie: str) -> None:
        """Sign a cookie out. That is noted in the store, so that no process takes a copy of it."""
        if self._signer(cookie):
            ended = Cell(_SIGNED_OUT, cookie.partition(".")[0])
            await notes.post(self._repository(), notes.Note(ended, None, _SESSION_SECONDS * 1000))

    def _signer(self, cookie: str) -> Clearance | None:
        given, content = cookie.encode(errors="replace"), cookie.rpartition(".")[0]
        for role in self._tokens if cookie.isascii() else ():
            if hmac.compare_digest(given, self._signed(role, content).encode()):
                return role
        return None

    def _signed(self, role: Clearance, content: str) -> str:
        return f"{content}.{hmac.new(self._tokens[role], content.encode(), 'sha256').hexdigest()}"


class Guard:
    """ASGI middleware that checks each request, and adds security headers to each response.

    It refuses unknown host names and cross-site requests. With a token, a client must sign in or
    send the token as a bearer. Without one, only clients on loopback are let in.
    """

    def __init__(self, app: ASGIApp, sessions: Sessions, hosts: Sequence[str]) -> None:
        self._app = app
        self._sessions = sessions
        self._hosts = {_host_name(host) or host for host in hosts} - {"0.0.0.0", "::"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = await self._intercept(Request(scope, receive)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send_with_headers)

    async def _intercept(self, request: Request) -> Response | None:
        """The response to give in place of the page, or None if the request may go on."""
        host = _host_name(request.headers.get("host", ""))
        if not (is_loopback(host) or host in self._hosts):
            return PlainTextResponse("The console does not go by this name. See --allow-host.", 403)
        if _is_cross_site(request):
            return PlainTextResponse("Cross-site requests are refused.", 403)
        if not self._sessions.are_needed:
            is_local = is_loopback(host) and request.client and is_loopback(request.client.host)
            return None if is_local else PlainTextResponse("Beyond loopback, set a token.", 403)
        try:
            return await self._authorize(request)
        except HandoffError as error:
            return explain(request, error)

    async def _authorize(self, request: Request) -> Response | None:
        route = request.method, request.scope["path"].removeprefix(root(request))
        if route == ("POST", "/sign-in"):
            return await self._sign_in(request)
        if route == ("POST", "/sign-out"):
            return await self._sign_out(request)
        if route == ("GET", "/style.css"):
            return None
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        role = self._sessions.role_of_token(bearer.encode("latin-1") if scheme == "Bearer" else b"")
        role = role or await self._sessions.role_of_cookie(request.cookies.get(_COOKIE, ""))
        if role is None:
            wanted = f"{quote(route[1])}?{request.scope['query_string'].decode('latin-1')}"
            return render(request, "sign-in", 401, next=wanted.rstrip("?") * (route[0] == "GET"))
        request.scope[ROLE] = role
        if role is Clearance.READER and request.method not in ("GET", "HEAD"):
            return render(request, "problem", 403, problem="This token can only look.")
        return None

    async def _sign_in(self, request: Request) -> Response:
        fields = await form(request)
        wanted = fields.get("next", "")
        if (role := self._sessions.role_of_token(fields.get("token", "").encode())) is None:
            return render(request, "sign-in", 401, wrong=True, next=wanted)
        response = RedirectResponse(
            root(request) + (wanted if _OWN_PAGE.match(wanted) else "/"), 303
        )
        response.set_cookie(
            _COOKIE,
            self._sessions.begin(role),
            max_age=_SESSION_SECONDS,
            path=f"{root(request)}/",
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="lax",
        )
        return response

    async def _sign_out(self, request: Request) -> Response:
        await self._sessions.end(request.cookies.get(_COOKIE, ""))
        response = RedirectResponse(f"{root(request)}/", 303)
        response.delete_cookie(_COOKIE, path=f"{root(request)}/")
        return response
