"""`ctx.patched`, which lets changed code keep to the old path for handoffs that have taken it."""

import cbor2

from handoff_mq.records import cbor
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.fingerprint import PATCHED, Fingerprint
from handoff_mq.steps.steps import Steps
from handoff_mq.store.leases import outliving

_CALL = Fingerprint(PATCHED)


async def is_patched(steps: Steps, name: str, origin: Origin) -> bool:
    """Gives one answer for the whole of a handoff, wherever it is asked for.

    The first answer is False if there are records ahead of the caller, since older code has then
    come past this point without asking.
    """
    step, replay, progress = f"patch: {name}", steps.replay_here(), steps.progress
    steps.checks.known_patches.add(step)
    if (entry := progress.records.next_for(step)) and entry.value:
        steps.replay.reach([entry])
        replay.reach([entry])
        return bool(cbor.loads(entry.value))
    progress.require_active()
    if not steps.is_live:
        await steps.recall.read_archived(replay, origin)
    answer = not (await replay.has_records_ahead(origin) or _may_be_behind_checkpoint(steps))
    with steps.patching:
        if step not in steps.patches:
            entry = progress.recorder.entry(
                step,
                value=cbor2.dumps(answer),
                call=_CALL,
                inside=outer.path if (outer := steps.current()) else (),
                lead_ms=origin.lead_ms,
                is_patch=answer,
                is_loose=not answer,
            )
            steps.patches[step] = answer, progress.recorder.write(entry)
    answer, written = steps.patches[step]
    await outliving(written)
    return answer


def _may_be_behind_checkpoint(steps: Steps) -> bool:
    """A handler that resumes may be on its way to the records from before its checkpoint."""
    return not steps.is_live and any(
        entry.call and not entry.inside and entry.name not in steps.replay.called
        for entry in steps.progress.records.all()
        if entry.position <= steps.first_position and entry.call != _CALL
    )
