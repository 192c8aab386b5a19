"""Settings: what was passed, else `HANDOFF_MQ_<NAME>`, else the default."""

import os
import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

from handoff_mq.errors import ConfigError
from handoff_mq.records.durations import age_to_ms, to_ms
from handoff_mq.records.names import SERVICE_NAME, shown
from handoff_mq.sqlite_urls import sqlite_file

EMBEDDED = "embedded"
_SQLITE = "sqlite:///"
_SHORTEST_KEY = 16
_DEFAULT_RETENTION = "7d"
DEFAULT_RETENTION_MS = to_ms(_DEFAULT_RETENTION, "retention")
_KINDS = {"sqlite": "sqlite", "postgresql": "postgres", "postgres": "postgres"}
_KINDS |= dict.fromkeys(("redis", "rediss", "valkey", "valkeys", "unix"), "redis")
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZE_UNITS |= {"ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40}
_SIZE = re.compile(r"(\d{1,100}(?:\.\d{1,100})?)\s*([kmgt]i?|)(?:b|bytes?)?")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "off", "0", ""), False)
_QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019")
_SCHEME = re.compile(r"[A-Za-z][\w+.-]*://")
_HOST = r"(?:\[[\w:.%]*\]|[\w.%-]*)(?::\d+(?![^/,?]))?"
_HOSTS_AND_PATH = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/[^?#&;,=\s]*)?")


@dataclass(frozen=True, slots=True)
class Settings:
    """The checked settings of one `HandoffMQ`, with sizes in bytes and durations in milliseconds.

    The fields that may hold a password or a key are left out of its `repr`.
    """

    store: str = field(repr=False)
    broker: str = field(repr=False)
    namespace: str
    lease_ms: int
    max_state_bytes: int
    max_worker_bytes: int
    max_message_bytes: int
    pack: int
    retention_ms: int
    max_hops: int
    service: str
    transit: str = field(repr=False)
    signing_keys: tuple[bytes, ...] = field(repr=False)
    encryption_keys: tuple[bytes, ...] = field(repr=False, default=())
    allow_data_loss: bool = False

    def __post_init__(self) -> None:
        if self.transit and not self.service:
            raise ConfigError("transit needs service too: the name that receipts are addressed to")

    @classmethod
    def resolve(cls, **passed: object) -> Self:
        """Fill in and check every setting. A `ConfigError` names the argument or the variable."""

        def pick(name: str, default: object) -> tuple[Any, str]:
            """A setting's value, and the name to blame if it is wrong."""
            if passed.get(name) is not None:
                return passed[name], name
            variable = f"HANDOFF_MQ_{name.upper()}"
            value = os.environ.get(variable, "").strip()
            if not name.endswith("_keys"):  # A quote may be part of a key.
                value = unwrapped(value)
            return (value, variable) if value else (default, name)

        return cls(
            store=_store(*pick("store", f"{_SQLITE}handoff_mq.db")),
            broker=_broker(*pick("broker", EMBEDDED)),
            namespace=_namespace(*pick("namespace", "handoff_mq")),
            lease_ms=to_ms(*pick("lease", 30), positive=True),
            max_state_bytes=_size(*pick("max_state_bytes", 64 << 20), least=1, most=400 << 20),
            max_worker_bytes=_size(*pick("max_worker_bytes", 256 << 20), least=1, most=1 << 40),
            max_message_bytes=_size(
                *pick("max_message_bytes", 256 << 10), least=256, most=512 << 20
            ),
            pack=whole_number(*pick("pack", 64), least=1, most=10_000),
            retention_ms=age_to_ms(*pick("retention", _DEFAULT_RETENTION), positive=True),
            max_hops=whole_number(*pick("max_hops", 100), least=1),
            service=_service(*pick("service", "")),
            transit=_transit(*pick("transit", "")),
            signing_keys=_keys(*pick("signing_keys", ())),
            encryption_keys=_keys(*pick("encryption_keys", ())),
            allow_data_loss=_boolean(*pick("allow_data_loss", False)),
        )

    @property
    def store_kind(self) -> str:
        return _KINDS[scheme_of(self.store)]

    @property
    def sqlite_path(self) -> Path:
        return Path(self.store.removeprefix(_SQLITE))


def scheme_of(url: str) -> str:
    """A URL's scheme in lower case, without the `+driver` that SQLAlchemy's URLs add."""
    scheme, separator, _ = url.partition("://")
    return scheme.partition("+")[0].lower() if separator else ""


def kind_of(url: str) -> str | None:
    """Which kind of database a URL names: "sqlite", "postgres", "redis" or none."""
    return _KINDS.get(scheme_of(url))


def redact(url: str) -> str:
    """A URL that is fit for a log: its scheme, hosts and path, with `...` for what is in doubt.

    A URL parser will not do, because the URLs that get reported are often the malformed ones.
    """
    scheme = _SCHEME.match(url)
    if not scheme:
        return url if url in ("", EMBEDDED) else "..."
    rest = url[scheme.end() :]
    if rest.startswith("/") and scheme_of(url) in ("sqlite", "file"):
        return url.partition("?")[0]
    credentials, _, rest = rest.rpartition("@")
    if re.search(r"[?&;,\s][\w.-]+\s*=", credentials):
        # The @ may be inside a parameter, and then what follows it is the end of a password.
        return f"{scheme[0]}..."
    after = _HOSTS_AND_PATH.sub("", rest, count=1)
    return scheme[0] + rest.removesuffix(after) + ("" if after[:1] in ("", "?") else "...")


def whole_number(value: object, name: str, *, least: int, most: int = 2**31 - 1) -> int:
    if isinstance(value, str) and re.fullmatch(r"\d{1,100}", value):
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        rule = f"a whole number from {least:,} to {most:,}"
        raise ConfigError(f"{name} must be {rule}, not {shown(value)}")
    return value


def _boolean(value: object, name: str) -> bool:
    text = value if isinstance(value, str) else shown(value)
    if (answer := _BOOLEANS.get(unwrapped(text).lower())) is None:
        raise ConfigError(f"{name} must be true or false, not {shown(value)}")
    return answer


def _size(value: object, name: str, *, least: int, most: int) -> int:
    size = value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        exact = Fraction(match[1]) * _SIZE_UNITS[match[2]]
        size = int(exact) if match[2] or exact.denominator == 1 else None
    if type(size) is not int or not least <= size <= most:
        raise ConfigError(
            f"{name} must be a whole number from {least:,} to {most:,} bytes, "
            f"or a size in that range such as '64Mi' or '1.5MB', not {shown(value)}"
        )
    return size


def unwrapped(text: str) -> str:
    """Remove the white space and quotes that come along from a file or a clipboard."""
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[1:][-1:] in _QUOTES else text


def _url(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ConfigError(f"{name} must be a URL as a str, not a {type(value).__name__}")
    return unwrapped(value)


def _lower_scheme(url: str) -> str:
    scheme, separator, rest = url.partition("://")
    return scheme.lower() + separator + rest


def _unusable(url: str, name: str, rule: str) -> ConfigError:
    if _SCHEME.match(url):
        found = repr(redact(url))
    elif url.lower().startswith("jdbc:"):
        found = "a JDBC URL"
    elif re.search(r"\b(host|server|dbname|password)\s*=", url.partition("://")[0], re.IGNORECASE):
        found = "a list of keywords such as host=..."
    else:
        found = "text that starts with no scheme (it is not shown, as it may hold a password)"
    return ConfigError(f"{name} must {rule}, not {found}")


def _store(value: object, name: str) -> str:
    url = _url(value, name)
    match kind_of(url):
        case "redis":
            return url
        case "postgres":
            return f"{scheme_of(url)}://{url.partition('://')[2]}"
        case "sqlite":
            return f"{_SQLITE}{sqlite_file(url, str(value), name)}"
    raise _unusable(url, name, "start with sqlite:///, redis:// or postgresql://")


def _broker(value: object, name: str) -> str:
    url = _url(value, name)
    if url.lower() == EMBEDDED:
        return EMBEDDED
    if not re.match("(amqps?|pyamqp|librabbitmq)://", url, re.IGNORECASE):
        raise _unusable(url, name, "be 'embedded' or an amqp:// URL")
    addresses = re.split(r"\s*,\s*(?=amqps?://)", url, flags=re.IGNORECASE)
    return ",".join(map(_lower_scheme, addresses))


def _namespace(namespace: object, name: str) -> str:
    if not isinstance(namespace, str) or not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", namespace):
        rule = "up to 40 lower-case letters, digits, _ and -, starting with a letter"
        raise ConfigError(f"{name} is {rule}, not {shown(namespace)}")
    if namespace in ("amq", "sqlite") or namespace.startswith("sqlite_"):
        raise ConfigError(f"{name} cannot be {namespace!r}: RabbitMQ or SQLite reserves it")
    return namespace


def _service(service: object, name: str) -> str:
    if not isinstance(service, str) or (service and not SERVICE_NAME.fullmatch(service)):
        rule = "up to 64 ASCII letters, digits and the marks _ . -, starting with a letter or digit"
        raise ConfigError(f"{name} is {rule}, not {shown(service)}")
    return service


def _transit(value: object, name: str) -> str:
    url = _url(value, name)
    if not url or kind_of(url) == "redis":
        return url
    if not re.match(r"s3://.|file:///.", url, re.IGNORECASE):
        raise _unusable(url, name, "start with redis://, s3:// or file:///")
    return _lower_scheme(url)


def _keys(keys: object, name: str) -> tuple[bytes, ...]:
    if isinstance(keys, str | bytes):
        keys = [key.strip() for key in keys.split(",")] if isinstance(keys, str) else [keys]
    if not (isinstance(keys, list | tuple) and all(k and isinstance(k, str | bytes) for k in keys)):
        raise ConfigError(f"{name} must be a list of keys, each text or bytes and none empty")
    encoded = tuple(key.encode() if isinstance(key, str) else key for key in keys)
    if encoded and len(encoded[0]) < _SHORTEST_KEY:
        raise ConfigError(
            f"the first of {name} is short enough to guess, as it has under {_SHORTEST_KEY} bytes; "
            "put one from `openssl rand -base64 32` in front, and the short one will still read"
        )
    return encoded
