"""Rewrites for asyncpg the PostgreSQL URLs that providers and other libraries print.

asyncpg knows only some of libpq's parameters, and sends every other one to the server as a setting.
"""

import os
import socket
import ssl
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, quote, urlencode, urlsplit

from handoff_mq.errors import ConfigError
from handoff_mq.settings import redact, whole_number

INVALID = (
    "the store is not a valid PostgreSQL URL: check its host and port, "
    "and percent-encode any / ? # [ ] in its password"
)

_IGNORED = (
    *("supa", "workaround", "pool_timeout", "socket_timeout", "max_connection_lifetime"),
    *("max_idle_connection_lifetime", "async_fallback", "prepare_threshold", "prepareThreshold"),
)
"""These label a connection or tune another library's pool. None of them bears on security."""
_SOCKET_OPTIONS = {
    "keepalives_idle": "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_YES, _NO = ("true", "1", "on", "yes"), ("false", "0", "off", "no")


@dataclass(frozen=True, repr=False)
class PostgresUrl:
    """What a URL asks for."""

    shown: str
    """The URL without its credentials, for messages."""
    dsns: list[str]
    """A URL that asyncpg understands, for each host."""
    search_path: str | None
    is_pooled: bool
    connect_seconds: int | None
    most_connections: int | None
    statement_cache_size: int | None
    socket_options: list[tuple[int, int, int]]
    files: dict[str, str]
    """The certificates and keys, by the parameter that names each."""


def parse(url: str) -> PostgresUrl:
    """Raises `ConfigError` for a parameter that we cannot honour."""
    parts, pairs = _split(url)
    query = {name: value for name, value in pairs if name not in _IGNORED}
    _refuse_the_impossible(query)
    _settle_tls(query)
    search_path = query.pop("currentSchema", None)  # In JDBC, this is a whole search path.
    if schema := query.pop("schema", None):  # In Prisma, this is one exact name.
        search_path = '"{}"'.format(schema.replace('"', '""'))
    cache_size = _number(query, "prepared_statement_cache_size")
    if fallback_name := query.pop("fallback_application_name", None):
        query.setdefault("application_name", fallback_name)
    return PostgresUrl(
        shown=redact(f"{parts.scheme}://{parts.netloc}{parts.path}"),
        search_path=search_path,
        is_pooled=_choice(query, "pgbouncer", *_YES, *_NO) in _YES,
        connect_seconds=_number(query, "connect_timeout"),
        most_connections=_number(query, "connection_limit"),
        statement_cache_size=_number(query, "statement_cache_size", cache_size),
        socket_options=_socket_options(query),
        files={name: query[name] for name in _FILES if name in query},
        # This comes last, because the lines above take our own parameters out of the query.
        dsns=_dsns(parts, query, [value for name, value in pairs if name == "host"]),
    )


def _split(url: str) -> tuple[SplitResult, list[tuple[str, str]]]:
    try:
        parts = urlsplit(url)
        pairs = parse_qsl(parts.query, strict_parsing=True)
    except ValueError:
        raise ConfigError(INVALID) from None
    # A bare / ? or # in a password ends the address early, and the @ turns up further on.
    further_on = parts.path + parts.fragment + "".join(name for name, _ in pairs)
    is_cut_short = ":" in parts.netloc and "@" not in parts.netloc and "@" in further_on
    if is_cut_short or not all(host[0] == "[" or _has_sound_port(host) for host in _hosts(parts)):
        raise ConfigError(INVALID)
    return parts, pairs


def _hosts(parts: SplitResult) -> list[str]:
    return [host for host in parts.netloc.rpartition("@")[2].split(",") if host]


def _has_sound_port(host: str) -> bool:
    port = host.partition(":")[2]
    return not port or (port.isdecimal() and int(port) < 1 << 16)


def _dsns(parts: SplitResult, query: dict[str, str], query_hosts: list[str]) -> list[str]:
    """One URL for each host, so that each gets its own time limit.

    asyncpg has one time limit for a whole list of hosts, which a dead host would use up.
    """
    # asyncpg ends the credentials at the first @, so one inside a password must be escaped.
    credentials = parts.netloc.rpartition("@")[0].replace("@", "%40")

    def dsn(address: str, **more: str) -> str:
        parameters = urlencode(query | more, quote_via=quote)
        return f"postgresql://{credentials}@{address}{parts.path}?{parameters}"

    if hosts := _hosts(parts):
        dsns = [dsn(host) for host in hosts]
        name, _, port = hosts[0].partition(":")
        if name == "localhost" and query.get("host", "").startswith("/"):
            # This is how Prisma names a socket. asyncpg reads it as TCP, so that is tried first.
            dsns.append(dsn("", port=port or query.get("port", "")))
        return dsns
    if not query_hosts:
        return [dsn("")]
    hosts, ports = ",".join(query_hosts).split(","), query.get("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise _refusal("port", "must give one port, or one for each host")
    return [dsn("", host=host, port=port) for host, port in zip(hosts, ports, strict=True)]


def _refuse_the_impossible(query: dict[str, str]) -> None:
    for name in ("channel_binding", "gssencmode"):
        if _choice(query, name, "disable", "prefer", "require") == "require":
            fix = "sslmode=verify-full, which proves the server's identity by its certificate"
            raise _refusal(f"{name}=require", f"is not supported by asyncpg; replace it with {fix}")
    if "sslidentity" in query:
        raise _refusal("sslidentity", "is not supported; give PEM files as sslcert and sslkey")
    if (kind := query.get("target_session_attrs")) in ("read-only", "standby"):
        raise _refusal(f"target_session_attrs={kind}", "cannot work, because a store must write")


def _settle_tls(query: dict[str, str]) -> None:
    """Turn every way of asking for TLS into `sslmode`. Of several, the strictest wins."""
    modes = [_choice(query, "sslmode", *_SSL_MODES, "no-verify")]
    switch = _choice(query, "ssl", *_SSL_MODES, *_YES, *_NO)
    if switch in _YES:  # In JDBC, node-postgres and asyncpg, ssl=true checks the certificate.
        switch = "require" if modes[0] else "verify-full"
    modes.append("disable" if switch in _NO else switch)
    accept = _choice(query, "sslaccept", "strict", "accept_invalid_certs")
    if accept and "sslcert" in query and "sslkey" not in query:
        authority = query.pop("sslcert")  # In Prisma, sslcert names the authority.
        if accept == "strict":
            query.setdefault("sslrootcert", authority)
    if accept == "strict" or query.get("sslrootcert") == "system":
        modes.append("verify-full")
    if asked := ["require" if mode == "no-verify" else mode for mode in modes if mode]:
        query["sslmode"] = max(asked, key=_SSL_MODES.index)
    if query.get("sslmode") == "verify-full" and _trusts_the_system(query):
        if not (bundle := ssl.get_default_verify_paths().cafile):
            raise _refusal("sslrootcert", "must name a file, as this system has no CA bundle")
        query["sslrootcert"] = bundle


def _trusts_the_system(query: dict[str, str]) -> bool:
    if named := query.get("sslrootcert") or os.environ.get("PGSSLROOTCERT"):
        return named == "system"
    usual_file = os.path.expanduser("~/.postgresql/root.crt")
    return "service" not in query and not os.path.exists(usual_file)


def _socket_options(query: dict[str, str]) -> list[tuple[int, int, int]]:
    """As in libpq, 0 keeps the system's default, and an option that the system lacks is ignored."""
    options = [
        (socket.IPPROTO_TCP, getattr(socket, constant), value)
        for name, constant in _SOCKET_OPTIONS.items()
        if (value := _number(query, name)) and hasattr(socket, constant)
    ]
    if _number(query, "keepalives", len(options)):
        options.append((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1))
    return options


def _number(query: dict[str, str], name: str, default: int | None = None) -> int | None:
    if name not in query:
        return default
    return whole_number(query.pop(name), f"{name} in the PostgreSQL URL", least=0)


def _choice(query: dict[str, str], name: str, *choices: str) -> str | None:
    if name not in query:
        return None
    if (value := query.pop(name).lower().replace("verify_", "verify-")) not in choices:
        raise _refusal(name, f"must be one of {', '.join(choices)}")
    return value


def _refusal(parameter: str, reason: str) -> ConfigError:
    return ConfigError(f"{parameter} in the PostgreSQL URL {reason}")
