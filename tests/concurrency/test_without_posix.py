"""The package in processes that lack what Windows lacks."""

import os

import pytest

from tests.support.waiting import until

# asyncio chooses its Unix loop as it is imported, and that loop needs some of these names.
WITHOUT_POSIX = """
import asyncio, os, signal, sys

for name in "fork forkpty register_at_fork killpg setsid getpgid getuid geteuid".split():
    delattr(os, name)
for name in "siginterrupt SIGKILL SIGHUP SIGQUIT SIGUSR1 SIGALRM alarm setitimer".split():
    delattr(signal, name)
for name in "fcntl resource pwd grp termios uvloop".split():
    sys.modules[name] = None
del asyncio.SelectorEventLoop.add_signal_handler
"""


@pytest.mark.new_interpreters
async def test_import_a_send_and_a_worker_need_nothing_of_posix(app):
    (app.folder / "sitecustomize.py").write_text(WITHOUT_POSIX)
    paths = [str(app.folder), *filter(None, [os.getenv("PYTHONPATH")])]
    app.environment["PYTHONPATH"] = os.pathsep.join(paths)
    app.write("""
        work = mq.channel("work", int)

        @work.consumer
        def handle(number):
            note([number, hasattr(os, "register_at_fork")])
    """)
    everything = """
import importlib, pkgutil, app, handoff_mq
for module in pkgutil.walk_packages(handoff_mq.__path__, "handoff_mq."):
    if not module.name.endswith(("__main__", "demo.app")):  # these two are programs
        importlib.import_module(module.name)
app.work.send_sync(7)
"""
    assert await app.exit_code(app.python("-c", everything)) == 0
    worker = await app.worker()
    await until(lambda: app.notes() or worker.poll() is not None)
    assert app.notes() == [[7, False]]
    worker.terminate()
    assert await app.exit_code(worker) == 0
