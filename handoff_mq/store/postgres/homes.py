"""Where a namespace's tables are, whether they are safe there, and what a role may do."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from handoff_mq.store.port import Finding

FSYNC = "SELECT current_setting('fsync')"


def chosen_schemas(url: str) -> list[str]:
    """The schemas that the URL itself names, leaving out the role's own search path."""
    query = dict(parse_qsl(urlsplit(url).query))
    if schema := query.get("schema"):
        return [schema]
    option = re.search(r"search_path=(\S+)", query.get("options", ""))
    path = query.get("search_path") or query.get("currentSchema") or (option[1] if option else "")
    return [name.strip(' "') for name in path.split(",") if name]


def durability(fsync: str) -> list[Finding]:
    """`fsync` is the one setting that can lose commits and that no session can change."""
    problem = "PostgreSQL has fsync off, so a power cut can lose handoffs"
    return [Finding(problem, "set fsync = on")] if fsync == "off" else []


class SchemaChecks:
    """Checks that a role reaches the namespace's tables, and may use or create them.

    It keeps two roles whose search paths differ from silently using two stores.
    """

    def __init__(self, url: str, namespace: str, sql: dict[str, str]) -> None:
        self._is_chosen = bool(chosen_schemas(url))
        self._namespace = namespace
        self._sql = sql

    async def lock(self, db: Any) -> None:
        """Wait for the lock under which the schema is changed. The transaction's end frees it."""
        await db.execute("SET LOCAL lock_timeout = 0")
        await db.execute(self._sql["lock_schema"])

    async def find_other_store(self, db: Any) -> Finding | None:
        """Names the namespace's tables in any schema but ours, unless the URL chose ours."""
        if self._is_chosen or not (homes := await db.fetch(self._sql["homes"])):
            return None
        role = await db.fetchrow(self._sql["role"])
        exists = await db.fetchval(self._sql["has_schema"])
        ours = await db.fetchval(self._sql["home"]) if exists else role["schema"]
        if not (others := {quoted: bare for quoted, bare, _ in homes if quoted != ours}):
            return None
        verb = "uses a separate store" if exists else "would make a second store"
        does = f"{verb} in the schema {ours}" if ours else "can use no schema on its search path"
        quoted, bare = next(iter(others.items()))
        return Finding(
            f"the namespace {self._namespace!r} has tables in the schema {', '.join(others)}, "
            f"and the role {role['name']} {does}",
            f"to share one store, add schema={bare} to the URL and grant the role the use of "
            f"{quoted} and its tables; to keep apart, name a schema of its own in the URL, "
            "or use another namespace",
            "schema",
        )

    async def obstacles(self, db: Any) -> list[Finding]:
        """What keeps this role from writing to the store, or from creating it."""
        role = await db.fetchrow(self._sql["role"])
        name, schema, found = role["name"], role["schema"], []
        if await db.fetchval(self._sql["has_schema"]):
            if grants := await db.fetch(self._sql["missing_grants"]):
                fix = "; ".join(f"GRANT {grant} TO {name}" for (grant,) in grants)
                found.append((f"the role {name} lacks privileges that the store needs", fix))
        elif not role["can_create"]:
            grant = f"GRANT USAGE, CREATE ON SCHEMA {schema or '<its schema>'} TO {name}"
            fix = f"{grant}, or run handoff-mq migrate as a role that has them"
            found.append((f"the role {name} cannot create the store's tables", fix))
        return [Finding(problem, fix, "permissions") for problem, fix in found]
