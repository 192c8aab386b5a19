"""The console's routes."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from importlib.resources import files

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from handoff_mq.admin import stamps
from handoff_mq.admin.api import Admin
from handoff_mq.admin.repairs import Repair
from handoff_mq.admin.report import timeline
from handoff_mq.console.charts import charts
from handoff_mq.console.results import ACTIONS, Results
from handoff_mq.console.views import form, render, root
from handoff_mq.errors import ConfigError, HandoffError

_MOST_LETTERS = 1000
_AT_ONCE = 32


class Pages:
    """Answers each route from `mq.admin`. It keeps nothing between requests."""

    def __init__(self, admin: Admin, namespace: str) -> None:
        self._admin = admin
        self._namespace = namespace

    def app(self) -> Starlette:
        style = files("handoff_mq.console").joinpath("templates/style.css").read_text("utf-8")
        routes = [
            Route("/", self._overview),
            Route("/search", self._search),
            Route("/handoffs/{id}", self._handoff),
            Route("/dead-letters", self._dead_letters),
            Route("/repair", self._repair, methods=["POST"]),
            Route("/repaired", self._repaired),
            Route("/style.css", Response(style, media_type="text/css")),
        ]
        return Starlette(routes=routes, exception_handlers={HandoffError: _explain})

    async def _overview(self, request: Request) -> Response:
        found = await self._admin.status()
        drawn = charts(found.history)
        return render(request, "overview", found=found, charts=drawn, namespace=self._namespace)

    async def _search(self, request: Request) -> Response:
        key = request.query_params.get("key", "")
        found = await self._admin.find(key) if key else []
        if not found and key.strip() not in ("", key):
            found = await self._admin.find(key.strip())
        if len(found) == 1:
            return RedirectResponse(f"{root(request)}/handoffs/{found[0].id}", 303)
        return render(request, "search", key=key, found=found)

    async def _handoff(self, request: Request) -> Response:
        handoff_id = request.path_params["id"]
        report = await self._admin.show(handoff_id, state="state" in request.query_params)
        if report is None:
            problem = "There is no such handoff. It was never sent to this store, or it was pruned."
            return render(request, "problem", 404, problem=problem)
        chain = await self._admin.chain(handoff_id)
        return render(request, "handoff", report=report, timeline=timeline(report), chain=chain)

    async def _dead_letters(self, request: Request) -> Response:
        channel, groups = request.query_params.get("channel"), defaultdict(list)
        unknown = await self._admin.unknown_deliveries(limit=_MOST_LETTERS)
        dead = await self._admin.dead_letters(channel=channel, limit=_MOST_LETTERS)
        for letter in (*unknown, *dead):
            if channel in (None, letter.channel):
                groups[letter.reason or "unknown", letter.channel].append(letter)
        cut_at = _MOST_LETTERS if _MOST_LETTERS in (len(dead), len(unknown)) else None
        return render(request, "dead-letters", groups=groups, cut_at=cut_at)

    async def _repair(self, request: Request) -> Response:
        fields = await form(request)
        action, _, scope = fields.get("action", "").partition(":")
        ids = fields.get("all", "").split() if scope == "all" else fields.getlist("id")
        act = self._action(action, fields)
        if not ids:
            raise ConfigError("Nothing was selected.")
        seen = _stamps(fields, ids)
        repairs: list[Repair] = []
        for at in range(0, len(ids), _AT_ONCE):
            repairs += await asyncio.gather(*(act(i, seen.get(i)) for i in ids[at : at + _AT_ONCE]))
        results = Results.of(action, repairs)
        if not seen:
            # Our own forms always send stamps, so this is a script, which needs no redirect.
            return render(request, "repaired", results=results)
        return RedirectResponse(f"{root(request)}/repaired?{results.to_query()}", 303)

    async def _repaired(self, request: Request) -> Response:
        return render(request, "repaired", results=Results.from_query(request.query_params))

    def _action(
        self, action: str, fields: QueryParams
    ) -> Callable[[str, str | None], Awaitable[Repair]]:
        admin, extend = self._admin, fields.get("extend", "").strip() or None
        steps = [step for step in fields.getlist("rerun_step") if step]
        if action not in ACTIONS:
            raise ConfigError("That is not something the console can do.")
        if action == "replay":
            return lambda one, seen: admin.replay(one, extend=extend, rerun_steps=steps, seen=seen)
        if action == "signal":
            name, value = fields.get("name", ""), fields.get("value", "")
            return lambda one, _: admin.signal(one, name, value)
        if action == "cancel":
            reason, chain = fields.get("reason", "").strip(), "chain" in fields
            return lambda one, _: admin.cancel(one, reason, chain=chain)
        if action == "resend":
            return lambda one, seen: admin.resolve(one, delivered=False, extend=extend, seen=seen)
        if action == "delivered":
            return lambda one, seen: admin.resolve(one, delivered=True, seen=seen)
        return lambda one, seen: admin.discard(one, seen=seen)


def _stamps(fields: QueryParams, ids: list[str]) -> dict[str, str]:
    """The stamp that each handoff had when the form was drawn. A script may send none."""
    if "seen" not in fields:
        return {}
    pairs = (pair.partition(":") for value in fields.getlist("seen") for pair in value.split())
    given = {handoff_id: stamp for handoff_id, _, stamp in pairs}
    if missing := [handoff_id for handoff_id in ids if handoff_id not in given]:
        raise ConfigError(f"The field seen has no stamp for {missing[0]}, so nothing was done.")
    return {handoff_id: stamps.parse(given[handoff_id], "seen") for handoff_id in ids}


def _explain(request: Request, error: Exception) -> Response:
    status = 400 if isinstance(error, ConfigError) else 503
    return render(request, "problem", status, problem=str(error))
