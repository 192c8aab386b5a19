"""The console's routes that change something, and the page that says what they did.

A form's result travels in the address to which it redirects. The console keeps no state, so that
any of an application's processes can answer the redirect.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from handoff_mq.admin import letters
from handoff_mq.admin.api import Admin
from handoff_mq.admin.erasing import Erasure
from handoff_mq.admin.repairs import Outcome, Repair
from handoff_mq.admin.rewind import parse_checkpoint
from handoff_mq.admin.steering import Answer, Operator
from handoff_mq.admin.summaries import Summary
from handoff_mq.console.views import form, render, root
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError
from handoff_mq.records.names import check_id, printable

_ACTIONS = ("replay", "discard", "resend", "delivered", "signal", "cancel")
_OUTCOMES: tuple[Outcome, ...] = ("refused", "skipped", "done")
"""Those that need the operator's attention come first, and so are the last to be left out."""
_LONGEST_QUERY = 3000
"""A proxy commonly allows 4 KB for all the headers of a response."""
_LONGEST_DETAIL = 400
_AT_ONCE = 32
_OUTDATED = "This subject's handoffs have changed since you saw them, so this press erased nothing."
_ERASED_ALREADY = "What you saw has been erased or pruned already, and nothing new is stored."


class Results(NamedTuple):
    """The outcomes of one press of a button: all of them counted, and some or all listed."""

    action: str
    counts: dict[str, int]
    listed: Sequence[Repair]

    @classmethod
    def of(cls, action: str, repairs: Sequence[Repair]) -> Self:
        return cls(action, dict(Counter(repair.outcome for repair in repairs)), repairs)

    @property
    def headline(self) -> str:
        words = {repair.label or repair.outcome for repair in self.listed}
        if len(self.counts) == len(words) == 1:
            return f"{sum(self.counts.values())} {words.pop()}"
        return ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items())

    @property
    def unlisted(self) -> int:
        return sum(self.counts.values()) - len(self.listed)

    def to_query(self) -> str:
        query = urlencode({"action": self.action, **self.counts})
        for repair in sorted(self.listed, key=lambda repair: _OUTCOMES.index(repair.outcome)):
            detail = printable(repair.console_detail or repair.detail, _LONGEST_DETAIL)
            said = f"{repair.id}|{repair.label}|{detail}".rstrip("|")
            row = urlencode({f"{repair.outcome}_id": said})
            if len(query) + len(row) >= _LONGEST_QUERY:
                break
            query += f"&{row}"
        return query

    @classmethod
    def from_query(cls, query: QueryParams) -> Self:
        counts: dict[str, str] = {name: n for name, n in query.items() if name in _OUTCOMES}
        is_counted = counts and all(n.isdecimal() and len(n) < 10 for n in counts.values())
        if query.get("action") not in _ACTIONS or not is_counted:
            raise ConfigError("This address does not hold the result of a repair.")
        listed = []
        for outcome in _OUTCOMES:
            for said in query.getlist(f"{outcome}_id"):
                handoff_id, _, rest = said.partition("|")
                label, _, detail = rest.partition("|")
                listed.append(Repair(check_id(handoff_id), outcome, detail, label))
        return cls(query["action"], {name: int(n) for name, n in counts.items()}, listed)


@dataclass(eq=False)
class Repairs:
    """Answers the console's forms."""

    _admin: Admin
    _engine: Engine

    def routes(self) -> list[Route]:
        return [
            Route("/repair", self._repair, methods=["POST"]),
            Route("/pause", self._pause, methods=["POST"]),
            Route("/erase", self._erase, methods=["GET", "POST"]),
            Route("/erased", self._erased),
            Route("/repaired", self._repaired),
            Route("/answered", self._answered),
        ]

    async def _repair(self, request: Request) -> Response:
        fields = await form(request)
        action, _, scope = fields.get("action", "").partition(":")
        ids = fields.get("all", "").split() if scope == "all" else fields.getlist("id")
        act = self._action(action, fields)
        if not ids:
            raise ConfigError("Nothing was selected.")
        seen = _etags(fields, ids)
        if action == "signal" and "redirect" in fields:
            return await self._answer(request, fields, act(ids[0], seen.get(ids[0])))
        repairs: list[Repair] = []
        for at in range(0, len(ids), _AT_ONCE):
            repairs += await asyncio.gather(*(act(i, seen.get(i)) for i in ids[at : at + _AT_ONCE]))
        results = Results.of(action, repairs)
        if not seen:
            # Our own forms always send etags, so this is a script, which needs no redirect.
            return await self._tell(request, results)
        return RedirectResponse(f"{root(request)}/repaired?{results.to_query()}", 303)

    async def _pause(self, request: Request) -> Response:
        fields = await form(request)
        acts = {"pause": self._admin.pause, "resume": self._admin.resume}
        if (act := acts.get(fields.get("action", ""))) is None:
            raise ConfigError("That is not something the console can do.")
        await act(fields.get("channel", ""))
        return RedirectResponse(f"{root(request)}/", 303)

    async def _erase(self, request: Request) -> Response:
        """Show what an erase would remove, and erase it on the second press.

        A subject names a person, so it is posted even for the dry run, and is in no address.
        """
        if request.method != "POST":
            return render(request, "erase", found=None, said=())
        fields = await form(request)
        subject, is_meant = fields.get("subject", ""), fields.get("action") == "erase"
        found = await self._admin.erase(subject, dry_run=True)
        if not is_meant:
            if not _has_content(found) and subject.strip() not in ("", subject):
                found = await self._admin.erase(subject := subject.strip(), dry_run=True)
            return render(request, "erase", found=found, person=subject, problem="")
        if fields.get("seen", found.stamp) == found.stamp:
            erased = await self._admin.erase(subject)
            if "seen" not in fields:  # a script, which needs no redirect
                return render(request, "erase", found=None, said=erased.sentences())
            return RedirectResponse(f"{root(request)}/erased?{_said(erased)}", 303)
        if _has_content(found):
            return render(request, "erase", 409, found=found, person=subject, problem=_OUTDATED)
        said = [_ERASED_ALREADY, *(found.sentences() if found.unfinished else ())]
        return render(request, "erase", found=None, said=said)

    async def _erased(self, request: Request) -> Response:
        return render(request, "erase", found=None, said=request.query_params.getlist("said"))

    async def _answer(
        self, request: Request, fields: QueryParams, signal: Awaitable[Repair]
    ) -> Response:
        """Answer a wait from its own form. A refusal shows the form again, with what was typed."""
        try:
            repair = await signal
        except ConfigError as error:
            repair = Repair(fields["id"], "refused", str(error))
        if repair.outcome == "refused" and (report := await self._admin.show(repair.id)):
            again = {name: fields.get(name, "") for name in ("name", "value", "reason", "other")}
            problem = repair.console_detail or repair.detail
            return render(request, "answer", 400, report=report, problem=problem, again=again)
        if repair.outcome == "done":
            answer = await self._operator().standing_answer(repair.id, fields.get("name", ""))
            if answer:
                query = urlencode(answer._asdict())
                return RedirectResponse(f"{root(request)}/answered?{query}", 303)
        query = Results.of("signal", [repair]).to_query()
        return RedirectResponse(f"{root(request)}/repaired?{query}", 303)

    async def _answered(self, request: Request) -> Response:
        """Show what became of an answer. It is read at each visit, as a worker may refuse late."""
        handoff_id, name_hash, token = (request.query_params.get(one, "") for one in Answer._fields)
        if not (token.isdecimal() and len(token) < 30):
            raise ConfigError("This address does not hold the result of an answer.")
        answer = Answer(check_id(handoff_id), check_id(name_hash), int(token))
        return await self._tell(
            request, Results.of("signal", [await self._operator().fate(answer)])
        )

    def _operator(self) -> Operator:
        return Operator(self._engine.repository(), self._engine.payloads, self._engine.settings)

    async def _signal(self, handoff_id: str, fields: QueryParams, seen: str | None) -> Repair:
        """Give a form's signal. An approval has its buttons in `value`, and JSON in `other`."""
        name, value, other = (fields.get(name, "") for name in ("name", "value", "other"))
        if value and other.strip():
            raise ConfigError('an answer is typed in as JSON: press "Signal" for it, or clear it')
        typed = value or other if "value" in fields or "other" in fields else "null"
        reason = fields.get("reason", "")
        return await self._admin.signal(handoff_id, name, typed, reason=reason, seen=seen)

    async def _repaired(self, request: Request) -> Response:
        return await self._tell(request, Results.from_query(request.query_params))

    async def _tell(self, request: Request, results: Results) -> Response:
        """Show the results. Keys may be confidential, so they are read here, and are in no URL."""
        found = await self._engine.repository().read_all([repair.id for repair in results.listed])
        handoffs = {r.decisive.envelope.id: Summary.of(r.decisive) for r in found if r.decisive}
        return render(request, "repaired", results=results, handoffs=handoffs)

    def _action(
        self, action: str, fields: QueryParams
    ) -> Callable[[str, str | None], Awaitable[Repair]]:
        admin, extend = self._admin, fields.get("extend", "").strip() or None
        steps = [step for step in fields.getlist("rerun_step") if step]
        if action not in _ACTIONS:
            raise ConfigError("That is not something the console can do.")
        if action == "replay":
            start = parse_checkpoint(fields.get("from_checkpoint") or None, "from_checkpoint")
            return lambda one, seen: admin.replay(
                one,
                extend=extend,
                rerun_steps=steps,
                from_checkpoint=start,
                accept_changes="accept_changes" in fields,
                seen=seen,
            )
        if action == "signal":
            return lambda one, seen: self._signal(one, fields, seen)
        if action == "cancel":
            reason, chain = fields.get("reason", "").strip(), "chain" in fields
            return lambda one, seen: admin.cancel(one, reason, chain=chain, seen=seen)
        if action == "resend":
            return lambda one, seen: admin.resolve(one, delivered=False, extend=extend, seen=seen)
        if action == "delivered":
            return lambda one, seen: admin.resolve(one, delivered=True, seen=seen)
        return lambda one, seen: admin.discard(one, seen=seen)


def _has_content(found: Erasure) -> bool:
    return bool(found.handoffs or found.staged_sends)


def _said(erased: Erasure) -> str:
    """An erase's sentences as a query. They do not name its subject."""
    sentences = [printable(sentence, 800) for sentence in erased.sentences()]
    said = sentences
    while len(query := urlencode({"said": said}, doseq=True)) > _LONGEST_QUERY:
        sentences = sentences[:-1]
        more = "It is not complete" if erased.unfinished else "There is more to tell"
        said = [*sentences, f"{more}. Look the subject up again to see what is left."]
    return query


def _etags(fields: QueryParams, ids: list[str]) -> dict[str, str]:
    """The etag that each handoff had when the form was drawn. A script may send none."""
    if "seen" not in fields:
        return {}
    pairs = (pair.partition(":") for value in fields.getlist("seen") for pair in value.split())
    given = {handoff_id: etag for handoff_id, _, etag in pairs}
    if missing := [handoff_id for handoff_id in ids if handoff_id not in given]:
        raise ConfigError(f"The field seen has no stamp for {missing[0]}, so nothing was done.")
    return {handoff_id: letters.parse(given[handoff_id], "seen") for handoff_id in ids}
