"""The demo's own namespace and processes, all removed again at the end."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from handoff_mq.brokers import make_transport
from handoff_mq.brokers.port import DEAD, Address
from handoff_mq.demo.agents import Agents
from handoff_mq.mq import HandoffMQ, engine_of
from handoff_mq.records.names import new_id

PATIENCE_SECONDS = 30

_COMMANDS = {
    "relay": ("handoff_mq", "relay"),
    "worker": ("handoff_mq", "worker", "handoff_mq.demo.app:mq", "--no-relay"),
    "sender": ("handoff_mq.demo.app",),
    "command": ("handoff_mq",),
}


class WrongOutcome(Exception):
    """A story did not end as it should."""


def check(holds: object, finding: str) -> str:
    if not holds:
        raise WrongOutcome(f"this does not hold: {finding}")
    return finding


class Stage:
    """Starts and kills the demo's processes, and removes its namespace at the end."""

    def __init__(self, folder: Path, store: str, broker: str | None) -> None:
        mq = HandoffMQ(store, broker, namespace=f"demo_{new_id()[:12]}")
        self.agents = Agents(mq, folder)
        self.engine = engine_of(mq)
        self.settings = self.engine.settings
        self._folder = folder
        self._log = folder / "processes.log"
        self._log.touch()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._transport = make_transport(self.settings)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HANDOFF_MQ_")}
        self._environment = inherited | {
            "HANDOFF_MQ_STORE": self.settings.store,
            "HANDOFF_MQ_BROKER": self.settings.broker,
            "HANDOFF_MQ_NAMESPACE": self.settings.namespace,
            "HANDOFF_MQ_LEASE": "1s",
            "HANDOFF_DEMO_FOLDER": str(folder),
        }

    async def __aenter__(self) -> Self:
        await self._transport.ready()
        await self.agents.mq.admin.migrate()
        return self

    async def __aexit__(self, *_: object) -> None:
        for name in list(self._processes):
            self.kill(name)
        try:
            await self.agents.mq.close()  # or its last counts would come after the removal
            await self.engine.repository().ask(lambda store: store.destroy())
            channels = map(Address.channel, self.engine.registry.routes)
            await self._transport.destroy([*channels, DEAD])
        finally:
            await self._transport.close()
            await self.agents.mq.close()

    def start(self, name: str, *arguments: str) -> None:
        """Start one of the demo's processes, unless it is running already."""
        if name not in self._processes:
            command = [sys.executable, "-m", *_COMMANDS[name], *arguments]
            with self._log.open("ab") as log:
                self._processes[name] = subprocess.Popen(
                    command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    async def stop(self, name: str) -> None:
        self._processes[name].terminate()
        check(await self._exit_code(name) == 0, f"the {name} stops cleanly")

    async def run(self, name: str, *arguments: str) -> int:
        self.start(name, *arguments)
        return await self._exit_code(name)

    async def _exit_code(self, name: str) -> int:
        await self.until(lambda: self._processes[name].poll() is not None, f"the {name} to exit")
        return self._processes.pop(name).returncode

    async def until(self, condition: Callable[[], object], what: str) -> None:
        give_up = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > give_up:
                raise WrongOutcome(f"waited {PATIENCE_SECONDS} s for {what}")
            await asyncio.sleep(0.01)

    def process_output(self) -> str:
        return self._log.read_text(errors="replace")[-5000:]
