"""The requests and responses that the errors of HTTP clients carry, without their secrets.

A request keeps its method, and its URL without credentials and query. A response keeps its status,
its body, its request, and its headers apart from cookies.
"""

import sys
from typing import Any
from urllib.parse import urlsplit

from handoff_mq.state.faults import Mismatch

_MAX_CAUSES = 12
_LIBRARIES = ("httpx", "httpx2", "requests")
_KINDS = {"Request": "request", "PreparedRequest": "request", "Response": "response"}
_SECRET_HEADERS = ("cookie", "authorization", "api-key", "token")
_FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")
"""The body is stored decoded and may be cut, so these headers would no longer describe it."""


def kind_of(value: object) -> tuple[str, str] | None:
    """The library, and "request" or "response". None for any other value."""
    for cls in type(value).__mro__:
        library = str(cls.__module__).partition(".")[0]
        if library in _LIBRARIES and cls.__name__ in _KINDS:
            return library, _KINDS[cls.__name__]
    return None


def split(value: Any) -> dict[str, Any] | None:
    """The plain data that `join` takes. Never reads from the network."""
    if (found := kind_of(value)) is None:
        return None
    library, kind = found
    if kind == "request":
        url = urlsplit(str(value.url))
        public = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="")
        return {"library": library, "method": value.method, "url": public.geturl()}
    headers = value.headers.items() if library == "requests" else value.headers.multi_items()
    return {
        "library": library,
        "status": value.status_code,
        "reason": value.reason if library == "requests" else value.reason_phrase,
        "headers": [
            [name, text]
            for name, text in headers
            if not name.lower().endswith(_SECRET_HEADERS + _FRAMING_HEADERS)
        ],
        "encoding": vars(value).get("encoding") or vars(value).get("_encoding"),
        "body": vars(value).get("_content") or b"",
        "request": split(_request_of(value)),
    }


def join(parts: dict[str, Any]) -> Any:
    name = parts["library"]
    library: Any = sys.modules.get(name) if name in _LIBRARIES else None
    if library is None:
        raise Mismatch("the HTTP client that made it is not loaded")
    if "method" in parts:
        request = library.Request(parts["method"], parts["url"])
        return request.prepare() if name == "requests" else request
    request = join(parts["request"]) if parts["request"] else None
    if name == "requests":
        response = library.Response()
        response.status_code, response.reason = parts["status"], parts["reason"]
        response.headers.update(parts["headers"])
        response._content, response._content_consumed = parts["body"], True
        response.request, response.url = request, request and request.url
    else:
        response = library.Response(
            parts["status"],
            headers=[(name.encode(), text.encode()) for name, text in parts["headers"]],
            content=parts["body"],
            request=request,
            extensions={"reason_phrase": parts["reason"].encode()},
        )
    if parts["encoding"]:
        response.encoding = parts["encoding"]
    return response


def secrets_of(error: BaseException | None) -> dict[str, str]:
    """The secrets in the URLs of an error and of its causes, whose text it may quote.

    Each maps to its replacement. It includes the host or path next to it, so that unrelated text
    is not replaced.
    """
    secrets = {}
    for _ in range(_MAX_CAUSES):
        if error is None:
            break
        for value in list(vars(error).values()):
            kind = (kind_of(value) or (None, None))[1]
            if kind_of(request := _request_of(value) if kind == "response" else value):
                url = urlsplit(str(request.url))
                credentials, _at, host = url.netloc.rpartition("@")
                if credentials:
                    secrets[f"//{credentials}@{host}"] = f"//{host}"
                if url.query:
                    secrets[f"{url.path}?{url.query}"] = url.path
        error = error.__cause__ or error.__context__
    return secrets


def redact(value: Any, secrets: dict[str, str]) -> Any:
    if type(value) is str:
        for secret, public in secrets.items():
            value = value.replace(secret, public)
    return value


def _request_of(response: object) -> Any:
    return vars(response).get("_request") or vars(response).get("request")
