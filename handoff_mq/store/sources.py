"""Loads the SQL and Lua that sit in files beside each store."""

import re
from functools import cache
from importlib.resources import files


@cache
def source(store: str, file: str, namespace: str = "") -> str:
    text = files(f"handoff_mq.store.{store}").joinpath(file).read_text(encoding="utf-8")
    return text.replace("{namespace}", namespace)


@cache
def named_queries(store: str, namespace: str, file: str = "queries.sql") -> dict[str, str]:
    """The statements of a file, by the `-- name:` line above each.

    In a statement, `{name}` stands for the one of that name.
    """
    _, *pieces = re.split(r"^-- name: (\w+)\n", source(store, file, namespace), flags=re.M)
    found = {name: text.strip() for name, text in zip(pieces[::2], pieces[1::2], strict=True)}
    return {name: re.sub(r"\{(\w+)\}", lambda m: found[m[1]], sql) for name, sql in found.items()}
