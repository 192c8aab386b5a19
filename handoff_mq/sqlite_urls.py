"""Which file a `sqlite:///` URL names, read as SQLAlchemy reads it."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from handoff_mq.errors import ConfigError

_QUERY = re.compile(r"\?(\w*(?:[=&].*)?)\Z", re.DOTALL)
"""A question mark that no parameter follows, as in `why?/app.db`, is part of the path."""
_DRIVER_ARGUMENTS = {"cached_statements", "check_same_thread", "detect_types", "isolation_level"}
_PRAGMAS = {"busy_timeout", "foreign_keys", "synchronous"}
_HARMLESS = {*_DRIVER_ARGUMENTS, *_PRAGMAS, "cache", "timeout", "uri"}
"""These tune the application's connections. Ours always wait out a lock and sync each commit."""
_HONOURED = {("mode", "rwc"), ("mode", "rw"), ("journal_mode", "wal")}
_TRUE = ("true", "yes", "on", "y", "t", "1")


def sqlite_file(url: str, typed: str, name: str) -> Path:
    """The file that `url` names.

    `typed` is the URL before its white space and quotes were removed. `name` is the name of the
    setting, for messages.
    """
    location = url.partition("://")[2]
    if not location.startswith("/"):
        raise _names_no_file(name)
    file, *query = _QUERY.split(location[1:])
    pairs = parse_qsl("".join(query), keep_blank_values=True)
    parameters = {key: value.lower() for key, value in pairs}
    if file.startswith("file:") and parameters.get("uri") in _TRUE:
        file = unquote(urlsplit(file).path)
    path = _absolute(file)

    # Version 0.1.0 took all that follows `sqlite:///` for the file's name. If it stored data there,
    # opening `path` would silently start an empty store.
    literal = _absolute(typed.partition(":///")[2])
    if literal != path and os.path.isfile(literal) and literal.stat().st_size:
        raise ConfigError(
            f"{name} names {str(path)!r}, but {str(literal)!r} holds data too. Stop every "
            f"process. Then rename that file, with its -wal and -shm files, and give {name} "
            "the new name; or move them away if you do not want their data"
        )

    if file in ("", ":memory:") or parameters.get("mode") == "memory":
        raise _names_no_file(name)
    for key, value in parameters.items():
        if key not in _HARMLESS and (key, value) not in _HONOURED:
            raise ConfigError(
                f"{name} has the parameter {key!r}, which a SQLite store cannot honour: "
                "it needs a file that it can write and lock, in WAL mode. Remove the parameter"
            )
    if parameters.get("mode") == "rw" and not path.exists():
        raise ConfigError(f"{name} has mode=rw, which makes no file, and there is no {str(path)!r}")
    return path


def _absolute(file: str) -> Path:
    """Resolve the path now, so that a later change of working folder opens no other file."""
    return Path(os.path.expanduser(file)).absolute()


def _names_no_file(name: str) -> ConfigError:
    examples = "sqlite:///relative.db or sqlite:////absolute.db"
    return ConfigError(f"{name} must name a file, as {examples} do")
