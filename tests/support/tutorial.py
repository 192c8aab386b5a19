"""Follows docs/tutorial.md, with its files and its commands as the page has them."""

import re
import shlex
import signal

from tests.support.docs import blocks, python_blocks
from tests.support.waiting import until

PAGE = "docs/tutorial.md"


def arguments(start):
    """Of the page's first command that starts so, for a Python interpreter."""
    lines = "".join(blocks(PAGE, "sh")).splitlines()
    program, *rest = shlex.split(next(line for line in lines if line.startswith(start)))
    return rest if program == "python" else ["-m", "handoff_mq", *rest]


async def run(app, start):
    process = app.python(*arguments(start))
    assert await app.exit_code(process) == 0, app.output(process)
    return app.output(process)


async def follow(app):
    def calls(worker):
        return sorted(re.findall("^(?:asking|paying).*", app.output(worker), flags=re.M))

    for name, code in zip(("desk.py", "request.py"), python_blocks(PAGE), strict=True):
        (app.folder / name).write_text(code)
    before, after = (text.splitlines() for text in blocks(PAGE, "text"))
    assert await run(app, "python request.py") == "sent\n"
    first = app.python(*arguments("handoff-mq worker"))
    await until(lambda: calls(first) == before)
    first.send_signal(signal.SIGKILL)
    second = app.python(*arguments("handoff-mq worker"))

    async def is_waiting():
        return re.search("suspended.*approval", await run(app, "handoff-mq show"), flags=re.S)

    await until(lambda: calls(second))
    await until(is_waiting)
    assert "order-7" in await run(app, "handoff-mq list")
    await run(app, "handoff-mq signal")
    assert (await run(app, "python request.py order-7 --wait")).endswith("refunded order-7\n")
    assert calls(second) == [*after, "paying 4000"]
