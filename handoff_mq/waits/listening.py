"""`ctx.wait` and `ctx.sleep`: waits for a signal, or for a time."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.outbox.access import Direct
from handoff_mq.payloads.pools import Load
from handoff_mq.records.names import printable
from handoff_mq.records.status import Reason, Refused, TooNew
from handoff_mq.state.signal_types import SignalType
from handoff_mq.state.versions import upgrade_json
from handoff_mq.steps.progress import Progress
from handoff_mq.waits import prompts
from handoff_mq.waits.past_waits import PastWaits
from handoff_mq.waits.prompts import Prompt
from handoff_mq.waits.rules import timeouts
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.mailbox import Signal, signal_key
from handoff_mq.waits.signals import Signals
from handoff_mq.waits.waits import Beginning, Look

log = logging.getLogger("handoff_mq")

SIGNALLED, SLEPT = "signalled", "slept"
"""The recorded endings, besides `timeouts.TIMED_OUT`."""
_LONGEST_NAP_MS = 250
"""A sleep up to this long stays in memory, since a suspension would cost more."""


@dataclass(eq=False)
class Sleep:
    """The end of one sleep, as something to wait for."""

    kind: ClassVar[str] = WaitKind.SLEEP

    _progress: Progress
    _for_ms: int
    _until: int | None
    brief_ms: int = 0

    async def begin(self, name: str, now: int) -> Beginning:
        until = now + self._for_ms if self._until is None else max(self._until, 0)
        if until - now <= _LONGEST_NAP_MS:
            self.brief_ms = 2 * _LONGEST_NAP_MS
        return Beginning(Awaited(name, WaitKind.SLEEP.value, now, until))

    async def look(self, awaited: Awaited, past: PastWaits) -> Look:
        now = await self._progress.lease.repository().now(HANDLER)
        return Look(awaited, SLEPT if awaited.is_due(now) else None, awaited.until or 0)

    async def value(self, awaited: Awaited, ending: Any, past: PastWaits) -> None:
        return None


@dataclass(eq=False)
class Listening:
    """One signal, as something to wait for. People take long, so the handler suspends at once."""

    kind: ClassVar[str] = WaitKind.SIGNAL
    brief_ms: ClassVar[int] = 0

    _progress: Progress
    _type: SignalType
    _timeout_ms: int | None
    _prompt: Any

    def __post_init__(self) -> None:
        self._id = self._progress.lease.record.envelope.id
        self._accepted: list[Any] = []

    @property
    def _signals(self) -> Signals:
        return Signals(Direct(self._progress.lease.repository(), HANDLER), self._progress.payloads)

    async def begin(self, name: str, now: int) -> Beginning:
        payloads, route = self._progress.payloads, self._progress.route
        awaited = timeouts.started(Awaited(name, WaitKind.SIGNAL.value, now), self._timeout_ms)
        prompt = Prompt(None, self._type.name, self._type.json_schema, self._type.path)
        if self._prompt is not None:
            schema = route.schema_for(self._prompt)
            encoded = await payloads.encode(route.name, schema, self._prompt)
            prompt = prompt._replace(value=encoded.data)
        if self._progress.lease.record.has_waited:  # only an earlier wait can have timed out
            await self._signals.reopen(self._id, name)
        if prompt == Prompt():
            return Beginning(awaited)
        data = prompt.encode()
        awaited = awaited._replace(prompt=prompts.reference(payloads, data))
        return Beginning(awaited, prompts.parts(payloads, self._id, awaited.prompt, data))

    async def look(self, awaited: Awaited, past: PastWaits) -> Look:
        try:
            signal = await self._signals.read(self._id, awaited.name)
            if signal is None or signal.token == awaited.set_aside:
                if not awaited.is_due(await self._progress.lease.repository().now(HANDLER)):
                    return Look(awaited)
                signal = await self._signals.time_out(self._id, awaited)
        except Refused as damage:
            self._progress.doom(_about(awaited, damage))
        if signal.data is None:
            return Look(awaited, timeouts.TIMED_OUT, awaited.until or 0)
        try:
            if signal.answers not in ("", awaited.stamp):
                raise Refused(Reason.STEP_MISMATCH, "it answers an earlier wait of this name")
            self._accepted = [await self._read(awaited, signal)]
        except TooNew as newer:
            self._progress.doom(_about(awaited, newer))
        except Refused as misfit:
            return await self.look(await self._set_aside(awaited, signal, misfit), past)
        return Look(awaited, SIGNALLED, signal.at)

    async def _read(self, awaited: Awaited, signal: Signal | None, load: Load | None = None) -> Any:
        """Returns the signal's value as the type that the wait expects. Raises `Refused`."""
        if signal is None or self._progress.payloads.signer.has_keys:
            key = signal_key(self._id, awaited.name)
            signal = await self._signals.read_part(key, trusting=False, load=load)
        if signal is None or signal.data is None:
            raise Refused(Reason.CHECKPOINT_MISSING, "it is not in the store")
        key_id = self._progress.lease.record.envelope.key_id
        data = self._signals.value(self._id, signal, is_encrypted=key_id)
        state, version = self._progress.route.state, self._version_of_json(awaited, signal)
        upgrade = partial(upgrade_json, state, version) if 0 < version < state.version else None
        return self._type.read(data, is_json=signal.is_json, upgrade=upgrade)

    def _version_of_json(self, awaited: Awaited, signal: Signal) -> int:
        """Returns the version of the state's class that the signal was written for.

        JSON does not carry one. An operator answered the wait as it was when it began. A value from
        code has the version of the worker that first accepted it.
        """
        records = self._progress.records
        entry = (records.beginning_of if signal.is_json else records.next_for)(awaited.name)
        return entry.code_version if entry else 0

    async def _set_aside(self, awaited: Awaited, signal: Signal, misfit: Refused) -> Awaited:
        """Records that the signal does not fit, so that another may replace it.

        The log leaves out the detail, which may quote the value.
        """
        awaited = awaited._replace(set_aside=signal.token, problem=printable(misfit.detail, 500))
        detail = f"the signal {awaited.name!r} does not fit: {misfit.detail}"
        await self._progress.recorder.note("set_aside", detail, awaited)
        channel = self._progress.route.name
        log.warning("%s: %s has set a signal aside (%s)", channel, self._id, misfit.reason)
        return awaited

    async def value(self, awaited: Awaited, ending: Any, past: PastWaits) -> Any:
        if ending == timeouts.TIMED_OUT:
            raise timeouts.error(awaited)
        try:
            return (
                self._accepted[0] if self._accepted else await self._read(awaited, None, past.load)
            )
        except Refused as refusal:
            self._progress.doom(_about(awaited, refusal))


def _about(awaited: Awaited, refusal: Refused) -> Refused:
    refusal.detail = f"the signal {awaited.name!r}: {refusal.detail}"
    return refusal
