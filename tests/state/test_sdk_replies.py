"""What real SDKs return arrives whole in a fresh process, with no `types=`."""

import json
import subprocess
import sys

import pytest

from tests.released.releases import RELEASES
from tests.support.docs import ROOT
from tests.support.waiting import until

pytestmark = [pytest.mark.new_interpreters, pytest.mark.timeout(400)]

SDKS = ["openai", "anthropic", "genai", "litellm", "langchain", "pydantic_ai", "agents", "mcp"]


@pytest.mark.parametrize("sdk", SDKS)
async def test_each_reply_arrives_as_typed_state_untyped_state_and_a_steps_value(app, sdk):
    app.configure(lease="5s")
    held = {}
    for side, code in (("first", -9), ("second", 0)):
        process = app.python("-m", "tests.sdks.crossing", sdk, side, PYTHONPATH=str(ROOT))
        await until(lambda process=process: process.poll() is not None, 190)
        assert process.returncode == code, app.output(process)
        held[side] = {(way, name): what for way, name, what in app.notes(side)}

    # A class of the application's own needs an annotation, unless an SDK's object holds it.
    sent = {
        (way, name): what
        for (way, name), what in held["first"].items()
        if not (way == "untyped" and is_own_class_refused(what, held["first"]["step", name]))
    }
    problems = [(side, *key, what) for side, notes in (("first", sent), ("second", held["second"]))
                for key, what in notes.items() if isinstance(what, str)]  # fmt: skip
    assert not problems, "\n".join(map(str, problems))
    assert len(sent) >= 15 and held["second"] == sent


def test_a_reply_that_a_release_accepted_keeps_its_bytes(tmp_path):
    """One process takes all releases, since importing the SDKs is most of its time."""
    for release in RELEASES:
        release.unpack(tmp_path)
    sdks = [sdk for sdk in SDKS if sdk != "litellm"]  # the first release refused all of its replies
    command = [sys.executable, "-m", "tests.sdks.same_bytes", str(tmp_path), *sdks]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    found = json.loads(printed.stdout.splitlines()[-1])
    for release in RELEASES:
        accepted, differing = found[release.name]
        assert accepted > 50 and differing == [], release.name


def is_own_class_refused(refusal, value):
    name = str(refusal).partition("no annotation reaches the class ")[2].partition(";")[0]
    return bool(name) and name in own_classes_outside_sdk_objects(value)


def own_classes_outside_sdk_objects(spelled_out):
    cls, held = spelled_out
    if cls.startswith("tests."):
        return {cls.rpartition(".")[2]}
    if cls not in ("builtins.dict", "builtins.list", "builtins.tuple"):
        return set()
    items = [item for _, item in held] if cls == "builtins.dict" else held
    return set().union(*map(own_classes_outside_sdk_objects, items))
