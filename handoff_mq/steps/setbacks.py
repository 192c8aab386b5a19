"""Decides when a *setback* stands. A setback is a step's error, a timeout, or a step's cut-off.

It stands once the code that received it goes on, and every replay then meets it again. Until then a
failed attempt forgets it, and the step runs again. `concurrency/lineage.py` says which code has
received it.
"""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

from handoff_mq.concurrency.lineage import Branch
from handoff_mq.errors import LeaseLost
from handoff_mq.steps.causes import causes
from handoff_mq.steps.journal import Entry
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.step_records import forgotten
from handoff_mq.store.leases import outliving


@dataclass(eq=False)
class Setback:
    """A recorded error, timeout or cut-off that this attempt has met."""

    owner: "Setbacks"
    entry: Entry
    error: BaseException | None
    let_go: Callable[[], Awaitable[None]] | None
    """Ends what a cut-off step has left running, once it is sure to stay cut off."""
    saved: Future[None] | None = None


class Setbacks:
    """The setbacks that one attempt has met."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._all: list[Setback] = []
        self._unreleased: list[Setback] = []

    def receive(
        self,
        branch: Branch,
        entry: Entry,
        error: BaseException | None = None,
        let_go: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Notes a branch's setback. It stands at once if the handler has left that branch
        behind."""
        self._all.append(setback := Setback(self, entry, error, let_go))
        if let_go:
            self._unreleased.append(setback)
        if any(one.was_left for one in branch.lineage()):
            self._stand([setback], "other work")
        else:
            branch.tell(setback)

    def note_going_on(self, branch: Branch, to: str) -> list[Setback]:
        """Makes this branch's setbacks stand, without waiting until that is stored.

        That is enough before something that has no effect until the completion, such as a staged
        send.
        """
        news = [setback for setback in branch.take_news() if setback.owner is self]
        self._stand(news, to)
        return news

    async def go_on(self, branch: Branch, to: str) -> None:
        """Makes this branch's setbacks stand, and waits until that is stored."""
        if not self._all and not branch.children:
            return
        for saved in {setback.saved for setback in self.note_going_on(branch, to)}:
            if saved:
                await outliving(saved)
        if self._unreleased:
            await self.let_go(of_all=False)

    async def let_go(self, *, of_all: bool) -> None:
        """Ends what cut-off steps have left running: for all of them, or for those that stand."""
        due = [setback for setback in self._unreleased if of_all or setback.entry.stands]
        self._unreleased = [setback for setback in self._unreleased if setback not in due]
        for setback in due:
            assert setback.let_go is not None
            await setback.let_go()

    @property
    def has_unreleased(self) -> bool:
        return bool(self._unreleased)

    def _stand(self, setbacks: list[Setback], to: str) -> None:
        if new := [setback for setback in setbacks if not setback.entry.stands]:
            for setback in new:
                setback.entry = setback.entry._replace(stands=to)
            with suppress(LeaseLost):  # whatever it goes on to is refused as well
                saved = self._progress.recorder.stand([one.entry.position for one in new], to)
                for setback in new:
                    setback.saved = saved

    def behind(self, error: BaseException | None) -> list[Entry]:
        """Returns the records of the setbacks that an error comes of."""
        found = set(map(id, causes(error, set(map(id, self.errors))))) if error else set()
        return [one.entry for one in self._all if one.error and id(one.error) in found]

    @property
    def errors(self) -> list[BaseException]:
        return [setback.error for setback in self._all if setback.error]

    def to_forget(self) -> list[Entry]:
        """Returns the records that a failed attempt drops."""
        standing = {one.entry.position for one in self._all if one.entry.stands}
        entries = self._progress.records.all()
        # A value is a setback too, once a framework has found it malformed.
        doubted = {one.entry.position for one in self._all if not one.entry.is_setback} - standing
        return forgotten(entries, standing) + [e for e in entries if e.position in doubted]
