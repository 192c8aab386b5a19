"""The console's routes that only look."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from handoff_mq.admin import family, letters, listing, waiting
from handoff_mq.admin.api import Admin
from handoff_mq.admin.report import report
from handoff_mq.admin.summaries import Summary
from handoff_mq.admin.timeline import time_spent, timeline
from handoff_mq.console.charts import bars, charts
from handoff_mq.console.views import render, root
from handoff_mq.engine import Engine
from handoff_mq.records.names import check_id
from handoff_mq.records.records import RECORD_KINDS
from handoff_mq.store import presence

_MOST_LETTERS = 1000
_HANDOFFS_PER_PAGE, _WAITS_PER_PAGE = 100, 25
_MOST_RUNNING = 10


@dataclass(eq=False)
class Pages:
    """Reads the store afresh for each page."""

    _admin: Admin
    _engine: Engine

    def routes(self) -> list[Route]:
        return [
            Route("/", self._overview),
            Route("/search", self._search),
            Route("/handoffs", self._handoffs),
            Route("/handoffs/{id}", self._handoff),
            Route("/waits", self._waits),
            Route("/workers", self._workers),
            Route("/dead-letters", self._dead_letters),
            _asset("style.css", "text/css"),
            _asset("refresh.js", "text/javascript"),
        ]

    async def _overview(self, request: Request) -> Response:
        found, namespace = await self._admin.status(), self._engine.settings.namespace
        drawn = charts(found.history)
        return render(request, "overview", found=found, charts=drawn, namespace=namespace)

    async def _search(self, request: Request) -> Response:
        key = request.query_params.get("key", "")
        found = await self._admin.find(key) if key else []
        if not found and key.strip() not in ("", key):
            found = await self._admin.find(key.strip())
        if len(found) == 1:
            return RedirectResponse(f"{root(request)}/handoffs/{found[0].id}", 303)
        return render(request, "search", key=key, found=found)

    async def _handoffs(self, request: Request) -> Response:
        chosen, after = _given(request, "channel", "status", "older_than"), _given(request, "after")
        found = await self._admin.handoffs(**chosen, **after, limit=_HANDOFFS_PER_PAGE + 1)
        queues = (await self._engine.repository().survey()).heads
        channels = {queue.channel for queue in queues if queue.kind in RECORD_KINDS}
        return render(
            request,
            "handoffs",
            found=found[:_HANDOFFS_PER_PAGE],
            next=found[-2].cursor if len(found) > _HANDOFFS_PER_PAGE else None,
            chosen=chosen,
            channels=sorted((channels | {chosen.get("channel", "")}) - {""}),
            statuses=listing.STATUSES,
        )

    async def _handoff(self, request: Request) -> Response:
        handoff_id, repository = check_id(request.path_params["id"]), self._engine.repository()
        records, state = await repository.read(handoff_id), "state" in request.query_params
        found = await report(repository, self._engine.payloads, records, state=state, values=True)
        if found is None:
            problem = "There is no such handoff. It was never sent to this store, or it was pruned."
            return render(request, "problem", 404, problem=problem)
        return render(
            request,
            "handoff",
            report=found,
            timeline=timeline(found),
            spent=time_spent(found),
            bars=bars(found),
            chain=await self._admin.chain(handoff_id),
            longest_chain=family.MOST,
        )

    async def _waits(self, request: Request) -> Response:
        repository, chosen = self._engine.repository(), _given(request, "channel")
        query = listing.Query(chosen.get("channel"), ("suspended", "running"))
        query = query._replace(keep=lambda record: getattr(record, "waits", ()))
        after = await listing.parse_cursor(repository, _given(request, "after").get("after"))
        found = await listing.page(repository, query, after, _WAITS_PER_PAGE + 1)
        handoffs = await repository.read_all([at[1] for at, _ in found[:_WAITS_PER_PAGE]])
        reads = {
            Summary.of(one.decisive): waiting.open_waits(repository, self._engine.payloads, one)
            for one in handoffs
            if one.decisive
        }
        return render(
            request,
            "waits",
            found=dict(zip(reads, await asyncio.gather(*reads.values()), strict=True)),
            is_later="after" in request.query_params,
            next=listing.cursor_of(found[-2][0]) if len(found) > _WAITS_PER_PAGE else None,
            chosen=chosen,
        )

    async def _workers(self, request: Request) -> Response:
        repository = self._engine.repository()
        workers = sorted(await presence.live_workers(repository), key=lambda w: (w.host, w.pid))
        ids = [one.id for worker in workers for one in worker.running[:_MOST_RUNNING]]
        found = [records.decisive for records in await repository.read_all(ids)] if ids else []
        running = {
            r.envelope.id: Summary.of(r) for r in found if r and r.status in ("running", "sending")
        }
        now = await repository.now()
        return render(
            request, "workers", workers=workers, running=running, now=now, most=_MOST_RUNNING
        )

    async def _dead_letters(self, request: Request) -> Response:
        """List dead letters. Each channel gets a share of the page, so none hides another's."""
        only, repository = request.query_params.get("channel"), self._engine.repository()
        most = _MOST_LETTERS + 1
        dead = [one async for one in letters.find(repository, letters.Filters(only), most)]
        unknown, shares = await letters.unknown(repository, only, most), defaultdict(list)
        for letter in (*unknown, *sorted(dead, key=lambda letter: letter.died_at)):
            shares[letter.channel, letter.reason is None].append(letter)
        share, groups = _share([len(found) for found in shares.values()]), defaultdict(list)
        for found in shares.values():
            for letter in found[:share]:
                groups[letter.reason or "unknown", letter.channel].append(letter)
        cut = [whose for whose, found in shares.items() if len(found) > share]
        return render(request, "dead-letters", groups=groups, cut=cut, share=share, only=only)


def _share(lengths: list[int]) -> int:
    """How many of each list fit on the page, when the short ones are shown whole."""
    room = _MOST_LETTERS
    for shown, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - shown)):
            return max(share, 1)
        room -= length
    return _MOST_LETTERS


def _given(request: Request, *names: str) -> dict[str, str]:
    """Those of the named query parameters that are not blank, as a form sends blank ones too."""
    return {name: text for name in names if (text := request.query_params.get(name, "").strip())}


def _asset(name: str, media_type: str) -> Route:
    content = files("handoff_mq.console").joinpath("templates", name).read_text("utf-8")
    return Route(f"/{name}", Response(content, media_type=media_type))
