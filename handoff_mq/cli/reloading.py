"""`worker --reload`: runs the worker as a child process, and starts it again when code changes."""

import logging
import os
import shlex
import sys
from pathlib import Path

from handoff_mq.cli.output import note
from handoff_mq.errors import ConfigError

_EXIT_SECONDS = 7
"""A worker ends by itself within this of its grace period."""


def run_reloading(grace_seconds: float) -> None:
    try:
        import watchfiles
    except ModuleNotFoundError:
        raise ConfigError("--reload needs watchfiles; install handoff-mq[reload]") from None

    def announce(changes: set[tuple[watchfiles.Change, str]]) -> None:
        note(f"Restarting for {', '.join(sorted({os.path.relpath(path) for _, path in changes}))}")

    logging.getLogger("watchfiles").setLevel(logging.ERROR)  # it reports each stop as a warning
    arguments = [argument for argument in sys.argv[1:] if argument != "--reload"]
    note(f"Watching the Python files in {Path.cwd()}")
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join([sys.executable, "-m", "handoff_mq", *arguments]),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=announce,
        sigint_timeout=int(grace_seconds) + _EXIT_SECONDS,
    )
