"""`python -m tests.sdks.same_bytes FOLDER SDK...` encodes each reply with today's codec and with
that of each release in FOLDER. For each, it prints how many it accepts and which of those differ.
"""

import asyncio
import importlib
import inspect
import json
import sys
from contextlib import suppress
from pathlib import Path


def replies(sdks):
    for sdk in sdks:
        for name, reply in importlib.import_module(f"tests.sdks.{sdk}_replies").REPLIES.items():
            value = reply.call()
            value = asyncio.run(value) if inspect.iscoroutine(value) else value
            yield f"{sdk} {name}", reply.hint, value


def encoded(replies):
    """The bytes of each reply that the `handoff_mq` at the front of the path accepts."""
    catalog = importlib.import_module("handoff_mq.state.catalog").Catalog
    found = {}
    for name, hint, value in replies:
        with suppress(importlib.import_module("handoff_mq").SerializationError):
            found[name] = catalog([]).schema(hint).encode(value, 1 << 24).data
    return found


def switch_to(release):
    for name in [name for name in sys.modules if name.startswith("handoff_mq")]:
        del sys.modules[name]
    sys.path.insert(0, str(release))
    assert Path(importlib.import_module("handoff_mq").__file__).is_relative_to(release)


values = list(replies(sys.argv[2:]))
today, report = encoded(values), {}
for folder in Path(sys.argv[1]).iterdir():
    switch_to(folder)
    old = encoded(values)
    report[folder.name] = len(old), [name for name in old if today.get(name) != old[name]]
print(json.dumps(report))
