"""What a repair did, carried in the address of the page that says so.

The console keeps no state, so that any of an application's processes can answer the redirect.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from handoff_mq.admin.repairs import ALREADY, PAST, Outcome, Repair
from handoff_mq.admin.steering import UNCHECKED
from handoff_mq.errors import ConfigError
from handoff_mq.model.names import check_id, printable

ACTIONS = tuple(PAST)

_OUTCOMES: tuple[Outcome, ...] = ("refused", "skipped", "done")
"""Those that need the operator's attention come first, and so are the last to be left out."""
LONGEST_QUERY = 3000
"""A proxy commonly allows 4 KB for all the headers of a response."""
_LONGEST_DETAIL = 400


class Results(NamedTuple):
    """The outcomes of one press of a button: all of them counted, and some or all listed."""

    action: str
    counts: dict[str, int]
    listed: Sequence[Repair]

    @classmethod
    def of(cls, action: str, repairs: Sequence[Repair]) -> Self:
        return cls(action, dict(Counter(repair.outcome for repair in repairs)), repairs)

    def word(self, repair: Repair) -> str:
        """A double click shows the result of its second press, which finds the work done."""
        if repair.outcome == "skipped" and repair.detail.startswith(self._already):
            return self._already.removeprefix("it was ")
        return "not checked yet" if repair.detail == UNCHECKED else repair.outcome

    @property
    def _already(self) -> str:
        return f"{ALREADY} {PAST[self.action]}"

    @property
    def headline(self) -> str:
        words = set(map(self.word, self.listed))
        if len(self.counts) == len(words) == 1:
            return f"{sum(self.counts.values())} {words.pop()}"
        return ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items())

    @property
    def unlisted(self) -> int:
        return sum(self.counts.values()) - len(self.listed)

    def to_query(self) -> str:
        query = urlencode({"action": self.action, **self.counts})
        for repair in sorted(self.listed, key=lambda repair: _OUTCOMES.index(repair.outcome)):
            said = f"{repair.id} {printable(repair.detail, _LONGEST_DETAIL)}".strip()
            row = urlencode({f"{repair.outcome}_id": said})
            if len(query) + len(row) >= LONGEST_QUERY:
                break
            query += f"&{row}"
        return query

    @classmethod
    def from_query(cls, query: QueryParams) -> Self:
        counts: dict[str, str] = {name: n for name, n in query.items() if name in _OUTCOMES}
        is_counted = counts and all(n.isdecimal() and len(n) < 10 for n in counts.values())
        if query.get("action") not in ACTIONS or not is_counted:
            raise ConfigError("This address does not hold the result of a repair.")
        listed = []
        for outcome in _OUTCOMES:
            for said in query.getlist(f"{outcome}_id"):
                handoff_id, _, detail = said.partition(" ")
                listed.append(Repair(check_id(handoff_id), outcome, detail))
        return cls(query["action"], {name: int(n) for name, n in counts.items()}, listed)
