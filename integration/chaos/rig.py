"""The servers and processes of one run."""

import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

from integration import servers
from integration.chaos import business
from integration.chaos.failover import Primary
from integration.chaos.proxy import Proxy
from tests.support.docs import ROOT

SHAPES = ("sqlite", "redis", "postgres", "separate", "cluster")
LEASE = 2.5
RETENTION = "3m"
"""A long run is pruned as it goes."""
KEY = "a key for the chaos that is long enough"
NEVER_KILLED = ("relay-0", "worker-0")
"""So that a leak has the whole run to show in."""


def _cluster(stack):
    nodes = [stack.enter_context(servers.RabbitMQ())]
    for _ in range(2):
        nodes.append(stack.enter_context(servers.RabbitMQ(epmd_port=nodes[0].epmd_port)))
        for command in (["stop_app"], ["join_cluster", nodes[0].node], ["start_app"]):
            nodes[-1].control(*command)
    return nodes


class Rig(AsyncExitStack):
    def __init__(self, shape, folder, sabotage):
        super().__init__()
        self.shape, self.folder = shape, Path(folder)
        self.stores, self.brokers, self.proxies, self.transit = [], [], [], None
        self.processes, self._commands = {}, {}
        self.has_cases = shape not in ("separate", "cluster")
        self._environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("HANDOFF_", "OTEL_", "PYTHON"))
        }
        self._environment |= {"PYTHONPATH": str(ROOT), "CHAOS_SABOTAGE": sabotage or ""}

    async def start_servers(self):
        kinds = {"sqlite": [], "redis": ["redis"], "separate": ["postgres", "redis"]}
        self.stores = [self.enter_context(Primary(k)) for k in kinds.get(self.shape, ["postgres"])]
        common = {"lease": LEASE, "broker": "embedded", "retention": RETENTION}
        common["encryption_keys"] = KEY
        if self.shape == "cluster":
            self.brokers = _cluster(self)
            common["broker"] = ",".join(node.url for node in self.brokers)
        elif self.stores:
            self.brokers = [self.enter_context(servers.RabbitMQ())]
            common["broker"] = (await self._proxied(self.brokers[0])).url
        self.addresses = {store: await self._proxied(store.server) for store in self.stores}
        stores = [address.url for address in self.addresses.values()] or self.store_urls
        self._front, self._back = (common | {"store": url} for url in (stores[0], stores[-1]))
        if self.shape == "separate":
            self.transit = self.enter_context(servers.Redis("--appendonly", "no"))
            shared = {"transit": self.transit.url, "signing_keys": "chaos" * 16}
            self._front |= shared | {"service": "front"}
            self._back |= shared | {"service": "back"}
        for url in self.store_urls:
            business.create(url)
        self.callback(self._kill_all)

    async def _proxied(self, server):
        self.proxies.append(await self.enter_async_context(Proxy(server)))
        return self.proxies[-1]

    @property
    def store_urls(self):
        """Past the proxies."""
        return [store.server.url for store in self.stores] or [f"sqlite:///{self.folder}/store.db"]

    def start_processes(self, chains, seconds):
        app = f"integration.chaos.{'casework' if self.has_cases else 'agents'}:mq"
        began = int(time.time()) + 2
        relay = [
            "-c",
            "from integration.chaos import sabotage; sabotage.apply(); import handoff_mq.__main__",
            "relay",
        ]
        for n, side in enumerate((self._front, self._back)):
            producer = ["-m", "integration.chaos.producer", n, chains, began, seconds]
            self._commands[f"producer-{n}"] = producer, self._front
            self._commands[f"relay-{n}"] = relay, side
        for n in range(3):
            self._commands[f"worker-{n}"] = (
                ["-m", "handoff_mq", "worker", app, "--no-relay"],
                self._back,
            )
        if self.has_cases:
            caller = ["-m", "integration.chaos.caller", chains, began, seconds]
            self._commands["caller"] = caller, self._front
        self.let_through(0)
        for name in self._commands:
            self.start(name)

    def start(self, name):
        arguments, settings = self._commands[name]
        variables = {f"HANDOFF_MQ_{k.upper()}": str(v) for k, v in settings.items()}
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", *map(str, arguments)],
                cwd=self.folder,
                env=self._environment | variables,
                stdout=log,
                stderr=log,
            )

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def _kill_all(self):
        for name in self.processes:
            self.kill(name)

    def let_through(self, chains):
        """The producers send up to this chain, which keeps the work abreast of the faults."""
        (self.folder / "next gate").write_text(str(int(chains)))
        (self.folder / "next gate").replace(self.folder / "gate")

    def finished_chains(self):
        path = self.folder / "notified.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def exited(self):
        """Those that have stopped by themselves, other than a sender that has finished."""
        codes = {name: process.poll() for name, process in self.processes.items()}
        return [
            f"{name} with {code}"
            for name, code in codes.items()
            if code is not None and (code or name.startswith(("relay", "worker")))
        ]

    def usage(self):
        """Resident megabytes and open sockets of the processes that are never killed."""
        found = {}
        for name in NEVER_KILLED:
            home = Path(f"/proc/{self.processes[name].pid}")
            pages = int((home / "statm").read_text().split()[1])
            sockets = sum("socket:" in os.path.realpath(fd) for fd in (home / "fd").iterdir())
            found[name] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6, sockets
        return found
