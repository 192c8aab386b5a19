"""Reads a Redis URL. Each parameter is honoured, passed over as harmless, or refused by name."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from redis.asyncio.connection import URL_QUERY_ARGUMENT_PARSERS, SSLConnection, parse_url

from handoff_mq.errors import ConfigError
from handoff_mq.settings import redact

NO_CLUSTER = "Redis Cluster is not supported; use a single primary, with or without Sentinel"

_SENTINEL_PORT = 26379


def _one_of(choices: dict[str, Any]) -> Callable[[str], Any]:
    return lambda text: choices[text.lower()]


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not (number := kind(text)) > 0:
            raise ValueError
        return number

    return read


def _certificate_check(text: str) -> str:
    levels = {"0": "none", "1": "optional", "2": "required", "false": "none", "true": "required"}
    word = text.lower().rpartition(".")[2].removeprefix("cert").lstrip("_-")
    return word if word in levels.values() else levels[word]


def _client_name(text: str) -> str:
    if not all("!" <= character <= "~" for character in text):
        raise ValueError  # Redis takes only printable ASCII, without spaces.
    return text


def _encoding(text: str) -> str:
    if "key".encode(text) != b"key":
        raise ValueError  # Redis could not read our commands.
    return text


_TRUE, _FALSE = ("true", "t", "yes", "y", "on", "1"), ("false", "f", "no", "n", "off", "0")
_flag = _one_of(dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False))
_TEXTS = (
    "host", "path", "username", "password", "lib_name", "lib_version",
    "encoding_errors", "sentinel_username", "sentinel_password", "ssl_keyfile",
    "ssl_certfile", "ssl_password", "ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_ciphers",
)  # fmt: skip
_READERS: dict[str, Callable[[str], Any]] = {
    **URL_QUERY_ARGUMENT_PARSERS,
    **dict.fromkeys(_TEXTS, str),
    "port": int,
    "client_name": _client_name,
    "encoding": _encoding,
    "ssl": _flag,
    "ssl_cert_reqs": _certificate_check,
    "protocol": _one_of({"2": 2, "3": 3}),
    "family": _one_of({"0": 0}),  # ioredis's word for "IPv4 or IPv6", which is what we do
    "max_connections": _positive(int),
    "socket_timeout": _positive(float),
    "socket_connect_timeout": _positive(float),
}
_ALIASES = {"tls": "ssl", "virtual_host": "db"}
_IGNORED = (
    "decode_responses", "legacy_responses", "timeout", "retry_on_timeout", "retry_on_error",
)  # fmt: skip
"""These have no effect, as we handle decoding, waiting for a connection and retries ourselves."""


class Sentinels(NamedTuple):
    """The sentinels to ask for the primary's address, and how to connect to them."""

    addresses: list[tuple[str, int]]
    service: str
    options: dict[str, Any]


class RedisUrl(NamedTuple):
    """What a URL names."""

    shown: str
    """The URL without its secrets."""
    options: dict[str, Any]
    """Arguments for redis-py's connection pool."""
    sentinels: Sentinels | None


def read_url(url: str) -> RedisUrl:
    try:
        parts = urlsplit(url)
        names = "".join(pair.partition("=")[0] for pair in parts.query.split("&"))
        if "@" in parts.fragment + names or (parts.hostname and "@" in parts.path):
            raise ValueError  # What looks like a path or a parameter is the rest of a password.
        return _read(parts, redact(url.partition("?")[0]))
    except ConfigError:
        raise
    except ValueError:  # Its text may quote a part of the password.
        fix = "check its port, and percent-encode any / ? # [ or ] in its password"
        raise ConfigError(f"{redact(url)} is not a valid Redis URL; {fix}") from None


def _read(parts: SplitResult, shown: str) -> RedisUrl:
    scheme, *variants = parts.scheme.split("+")
    if "cluster" in variants:
        raise ConfigError(f"{shown}: {NO_CLUSTER}")
    is_socket = bool({"unix", "socket"} & {scheme, *variants})
    is_tls = scheme in ("rediss", "valkeys") or bool({"ssl", "tls"} & {*variants})
    netloc, path, service = parts.netloc, parts.path, ""
    addresses = []
    if "sentinel" in variants:
        credentials, at, hosts = netloc.rpartition("@")
        addresses = [_sentinel_address(host) for host in hosts.split(",")]
        service, _, database = path.strip("/").partition("/")
        if not service or not (database or "0").isdecimal():
            raise ConfigError(f"{shown} must end with /service or /service/database_number")
        netloc, path = credentials + at, f"/{database}"
    found = parse_url(f"{'unix' if is_socket else 'redis'}://{netloc}{path}")

    options = _parameters(parts.query, shown)
    # As in redis-py, ?db= wins over the path, and any other parameter loses to the URL's own part.
    options = {**options, **found, **({"db": options["db"]} if "db" in options else {})}
    if not options.get("ssl", True) and is_tls:
        raise ConfigError(f"{shown} asks for TLS, but its parameter ssl turns it off")
    is_tls = options.pop("ssl", is_tls)
    if is_socket and (is_tls or parts.hostname not in (None, "localhost") or "path" not in options):
        raise ConfigError(f"{shown} must be like unix:///path/to/redis.sock, without TLS")
    for name in options:
        if name.startswith("ssl_") and not is_tls:
            raise ConfigError(f"{shown}: the parameter {name} needs TLS; use rediss://")
        if name.startswith("sentinel_") and not service:
            raise ConfigError(f"{shown}: the parameter {name} needs redis+sentinel://")
    if is_tls:
        options["connection_class"] = SSLConnection
    if not service:
        return RedisUrl(shown, options, None)
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    login = {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinels = Sentinels(addresses, unquote(service), tls | login | {"ssl": is_tls})
    return RedisUrl(shown, options, sentinels)


def _sentinel_address(host: str) -> tuple[str, int]:
    parts = urlsplit(f"//{host}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or _SENTINEL_PORT


def _parameters(query: str, shown: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for typed, text in parse_qsl(query):
        name = _ALIASES.get(typed.lower(), typed.lower())
        if name in _IGNORED:
            continue
        if name not in _READERS:
            raise ConfigError(f"{shown}: the parameter {typed} is not supported; remove it")
        try:
            options.setdefault(name, _READERS[name](text))
        except (LookupError, ValueError):
            raise ConfigError(f"{shown}: the parameter {typed} cannot have that value") from None
    options.pop("family", None)
    return options
