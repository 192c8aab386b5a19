import json

from tests.crashes import windows
from tests.support.docs import ROOT
from tests.support.waiting import until

NAMED = windows.SHARED_STORE | windows.THROUGH_A_BROKER | windows.SEPARATE_STORES
_RELAY = ("publish channel", "stored channel")


async def _lives(app, chosen, settings):
    arguments = json.dumps(settings), json.dumps([None, *chosen.values()])
    process = app.python("-m", "tests.crashes.life", *arguments, PYTHONPATH=str(ROOT))
    await until(lambda: process.poll() is not None, 170)
    return [_life(app.folder / str(n)) for n in range(len(chosen) + 1)]


async def waits_survive_each(app, **settings):
    undisturbed, *lives = await _lives(app, windows.WAITING, settings | {"life": "waiting"})
    named = {effect for effect, _ in (NAMED | windows.WAITING).values()}
    unnamed = set(undisturbed["effects"]) - named
    claims = {"claim kid consumer running", "kid consumer running"}  # a picked one is a write
    assert unnamed <= {"c delivery pending", *claims}, unnamed
    for name, life in zip(windows.WAITING, lives, strict=True):
        assert life["exit codes"] == ["-9", "0"], name
        assert (life["ending"], life["experience"]) == (["cancelled"], ["[[10, 20], true]"]), name
        assert life["effects"].count("run pay") == 1 + name.endswith("has run"), name


async def order_survives_each(app, **settings):
    undisturbed, *lives = await _lives(app, windows.ORDERED, settings | {"life": "ordered"})
    named = {effect for effect, _ in (windows.WAITING | windows.ORDERED).values()}
    assert set(undisturbed["effects"]) - named <= {"run 1", "run 2", "c consumer running", *_RELAY}
    for (name, (fatal, _)), life in zip(windows.ORDERED.items(), lives, strict=True):
        assert (life["exit codes"], life["ending"]) == (["-9", "0"], ["done"]), name
        runs = [effect for effect in life["effects"] if effect.startswith("run")]
        assert runs == ["run 0"] * (1 + (fatal == "run 0")) + ["run 1", "run 2"], name


async def a_cycle_is_broken_after_each(app, **settings):
    _, *lives = await _lives(app, windows.CYCLE, settings | {"life": "cycle"})
    for name, life in zip(windows.CYCLE, lives, strict=True):
        assert (life["exit codes"], life["ending"]) == (["-9", "0"], ["deadlock"]), name


async def erasing_survives_each(app, **settings):
    undisturbed, *lives = await _lives(app, windows.ERASING, settings | {"life": "erasing"})
    named = {effect for effect, _ in (NAMED | windows.ORDERED | windows.ERASING).values()}
    assert {one for one in undisturbed["effects"] if not one.startswith(("onward", "claim"))} <= {
        "c consumer running",
        *named,
    }
    for (name, (fatal, _)), life in zip(windows.ERASING.items(), lives, strict=True):
        assert (life["exit codes"], life["ending"]) == (["-9", "0"], ["done"]), name
        # Two conversations run side by side, so a kill may cut off a step of each.
        assert 3 + (fatal == "run think") <= life["effects"].count("run think") <= 5, name


async def a_holder_survives_each(app, **settings):
    _, *lives = await _lives(app, windows.HOLDING, settings | {"life": "holding"})
    for name, life in zip(windows.HOLDING, lives, strict=True):
        assert (life["exit codes"], life["ending"]) == (["-9", "0"], ["answer"]), name
        assert "run mail" not in life["effects"], name


async def undoing_survives_each(app, why, **settings):
    chosen, ending, clean_up = {
        "cancelled": (windows.CANCELLED, "cancelled cancelled", ["release", "apologise"]),
        "rejected": (windows.REJECTED, "dead rejected", []),
    }[why]
    undisturbed, *lives = await _lives(app, chosen, settings | {"life": why})
    named = {effect for effect, _ in (NAMED | windows.WAITING | chosen).values()}
    assert set(undisturbed["effects"]) - named <= {"c delivery pending"}
    order = ["book flight", "book hotel", *clean_up, "unbook hotel", "unbook flight"]
    for (name, (fatal, _)), life in zip(chosen.items(), lives, strict=True):
        assert (life["exit codes"], life["ending"]) == (["-9", "0"], [ending]), name
        runs = [one.removeprefix("run ") for one in life["effects"] if one.startswith("run")]
        assert runs == [run for run in order for _ in range(1 + (fatal == f"run {run}"))], name


async def survives_each(app, chosen, **settings):
    undisturbed, *lives = await _lives(app, chosen, settings)
    assert undisturbed["ending"] == ["done"]
    unnamed = set(undisturbed["effects"]) - {effect for effect, _ in NAMED.values()}
    assert unnamed <= {"c delivery pending"}  # a publish may fail while its queue is still new
    for (name, (fatal, _)), life in zip(chosen.items(), lives, strict=True):
        effects = life["effects"]
        assert life["exit codes"] == ["-9", "0"], name
        # The relay works beside the handler, so any of its effects can fall inside a step.
        in_a_step = name.startswith(("relay", "accept", "transit", "receipt"))
        is_open = fatal == "run charge" or (in_a_step and life["ending"] == ["step_unknown"])
        assert life["ending"] == ["step_unknown" if is_open else "done"], name
        runs = [effects.count(f"run {what}") for what in ("research", "charge", "mail")]
        assert runs == [1 + (fatal == "run research"), 1, not is_open], name
        records = [at for at, one in enumerate(effects) if one == "c consumer running + journal"]
        for run, recorded in zip(("run first choice", "run reserve"), records[::2], strict=False):
            assert run in effects[:recorded] and run not in effects[recorded:], name


def _life(folder):
    found = {path.name: path.read_text().splitlines() for path in folder.glob("e*")}
    return {"ending": None} | found
