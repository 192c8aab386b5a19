"""`ctx.patched`: lets changed code keep to the old path for handoffs that have taken it."""

import threading
from concurrent.futures import Future

import cbor2

from handoff_mq.records import cbor
from handoff_mq.steps.fingerprint import Fingerprint
from handoff_mq.steps.steps import Steps
from handoff_mq.steps.turns import Origin
from handoff_mq.store.leases import outliving


class Patches:
    """A patch has one answer for the whole of a handoff, wherever it is asked for."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._answers: dict[str, tuple[bool, Future[None]]] = {}
        self._lock = threading.Lock()

    async def has(self, name: str, origin: Origin) -> bool:
        steps, step = self._steps, f"patch: {name}"
        steps.checks.known_patches.add(step)
        replay, progress = steps.replay_here(), steps.progress
        if (entry := progress.records.next_for(step)) and entry.value:
            steps.replay.reach([entry])
            replay.reach([entry])
            return bool(cbor.loads(entry.value))
        progress.require_active()
        is_patched = not (
            await replay.has_records_ahead(origin) or self._may_be_behind_checkpoint()
        )
        with self._lock:
            if step not in self._answers:
                entry = progress.recorder.entry(
                    step,
                    value=cbor2.dumps(is_patched),
                    call=Fingerprint("ctx.patched"),
                    inside=outer.path if (outer := steps.current()) else (),
                    lead_ms=origin.lead_ms,
                    is_patch=is_patched,
                    is_loose=not is_patched,
                )
                self._answers[step] = is_patched, progress.recorder.write(entry)
        is_patched, written = self._answers[step]
        await outliving(written)
        return is_patched

    def _may_be_behind_checkpoint(self) -> bool:
        """A handler that resumes may be on its way to the records from before its checkpoint."""
        steps = self._steps
        return not steps.is_live and any(
            entry.call and not entry.inside and entry.name not in steps.replay.called
            for entry in steps.progress.records.all()
            if entry.position <= steps.first_position and entry.call != Fingerprint("ctx.patched")
        )
