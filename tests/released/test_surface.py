"""Programs written against a release keep working: its names, parameters, flags and routes stay."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from tests.released.checks import each_release
from tests.released.compatibility import breaks
from tests.released.releases import RELEASES, ROOT
from tests.released.surface import signature

INTENDED_BREAKS = {
    "handoff_mq.Channel.consumer: the default of strict_steps was False and is True": (
        "`strict_steps` defaults to True"
    ),
    "admin.show()['execution']['steps'][]['fallback_for'] is gone": (
        "In `admin.show`, a step has `stands` in place of `fallback_for`"
    ),
} | {
    f"handoff_mq.{context}.step: the default of {name} was <object object> and is None": (
        "`ctx.step` takes its name and function by position only"
    )
    for context in ("Context", "SyncContext")
    for name in ("name", "fn")
}
INTENDED_BREAKS |= {
    f"handoff-mq {flag} is gone": "The flags `--since`, `--until` and `--retention` are gone"
    for flag in (
        "prune --retention",
        *(
            f"dlq {to} {flag}"
            for to in ("list", "replay", "discard")
            for flag in ("--since", "--until")
        ),
    )
}
"""Each break as `breaks` words it, and the words of the entry in CHANGELOG.md that announces it."""


@cache
def listing(path):
    done = subprocess.run(
        [sys.executable, "-P", "-m", "tests.released.surface"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def breaks_of(release):
    return set(breaks(json.loads(release.surface.read_text()), listing(str(ROOT))))


def unannounced(intended, changelog):
    entries = " ".join(changelog.split())
    return [line for line, words in intended.items() if not words or words not in entries]


@each_release
def test_nothing_that_was_released_is_gone_or_changed_by_accident(release):
    assert breaks_of(release) - INTENDED_BREAKS.keys() == set()


def test_each_intended_break_is_real_and_in_the_changelog():
    assert INTENDED_BREAKS.keys() - set().union(*map(breaks_of, RELEASES)) == set()
    changelog = ROOT / "CHANGELOG.md"
    assert unannounced(INTENDED_BREAKS, changelog.read_text() if changelog.exists() else "") == []
    planted = {"f is gone": "`f` is now `g`", "h is gone": "`h` is removed", "i is gone": ""}
    assert unannounced(planted, "- `f` is\n  now `g`.") == ["h is gone", "i is gone"]


@each_release
def test_breaks_that_are_planted_in_the_released_code_are_all_found(release, tmp_path):
    path = release.unpack(tmp_path)
    for file in (tmp_path / release.name).rglob("*.py"):
        source = file.read_text()
        for old, new in (
            ('    "Lazy",\n', ""),
            ("def readiness_sync(", "def is_ready_sync("),
            ("def schema_sql(self)", "def schema_sql(self, dialect)"),
            ("    record: Kind\n", "    kind: Kind\n"),
            ("letter.record", "letter.kind"),
            ('TOO_OLD = "too_old"', 'TOO_OLD = "ancient"'),
            ("ConfigError(HandoffError, ValueError)", "ConfigError(HandoffError)"),
            ("HANDOFF_MQ_CONSOLE_TOKEN", "HANDOFF_MQ_TOKEN"),
            ('"--retention",', ""),
            ('Route("/search"', 'Route("/find"'),
            ('"/readyz":', '"/ready":'),
            ('"handoff_sent_count"', '"handoff_sends"'),
        ):
            source = source.replace(old, new)
        file.write_text(source)
    found = "\n".join(breaks(json.loads(release.surface.read_text()), listing(path)))
    for line in (
        "handoff_mq.Lazy is gone",
        "handoff_mq.Channel.readiness_sync is gone",
        "admin.schema_sql: dialect is new and has no default",
        "admin.dead_letters()[].record is gone",
        "reason.TOO_OLD: value was 'too_old' and is 'ancient'",
        "handoff_mq.ConfigError: it is no longer a ValueError",
        "$HANDOFF_MQ_CONSOLE_TOKEN is gone",
        "handoff-mq prune --retention is gone",
        "console GET /search?key=key: status was 303 and is 404",
        "probe GET /readyz: status was 200 and is 404",
        "metric handoff_sent_count_total is gone",
    ):
        assert line in found


@pytest.mark.parametrize(
    ("today", "why"),
    [
        (lambda a, b=1, *rest, c=2: 0, None),
        (lambda a=0, b=1, *others, d=3, c=2: 0, None),
        (lambda a=..., b=1, /, *rest, c=2, **keywords: 0, None),
        (lambda a, /, b=1, *rest, c=2: 0, "a can no longer be passed by name"),
        (lambda x, b=1, *rest, c=2, a=0: 0, "a is gone or has moved"),
        (lambda b=1, a=0, *rest, c=2: 0, "b is gone or has moved"),
        (lambda a, b=1, d=3, *rest, c=2: 0, "rest is gone or has moved"),
        (lambda a, b=1, *, c=2: 0, "rest is gone or has moved"),
        (lambda a, b=1, *rest, **keywords: 0, "c is gone or has moved"),
        (lambda a, b=1, *rest, c=3: 0, "the default of c was 2 and is 3"),
        (lambda a, b, *rest, c=2: 0, "the default of b was 1 and is None"),
        (lambda a, b=1, *rest, c=2, d: 0, "d is new and has no default"),
    ],
)
def test_a_signature_may_only_grow(today, why):
    found = breaks({"f": signature(lambda a, b=1, *rest, c=2: 0)}, {"f": signature(today)})
    assert f"f: {why}" in found if why else found == []
