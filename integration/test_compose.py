"""`docker-compose.yml` is valid, and its commands work as plain processes on private servers."""

import json
import os
import re
import subprocess
from itertools import pairwise

import pytest

from integration import servers
from integration.conftest import require
from integration.servers.process import free_port
from tests.support.docs import ROOT
from tests.support.example import get_a_refund
from tests.support.waiting import until

pytestmark = pytest.mark.new_interpreters


def compose(**environment):
    program = require(lambda: servers.find("docker-compose"))
    command = [program, "--profile", "*", "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | environment))


class Stack:
    """Starts a service's own command, with its addresses replaced by local ones."""

    def __init__(self, app, services, addresses):
        self._app, self._services, self._addresses = app, services, addresses
        self._port, self._api_port = free_port(), free_port()

    def start(self, name):
        service = self._services[name]
        settings = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        for variable, value in service.get("environment", {}).items():
            host = re.search(r"(?:@|//)([\w-]+):\d+", value)
            settings[variable] = value
            if host:
                local = {"mail": f"http://127.0.0.1:{self._port}/"} | self._addresses
                settings[variable] = local[host[1]]
        local = {"0.0.0.0": "127.0.0.1", "8025": str(self._port), "9464": str(free_port())}
        local["8000"] = str(self._api_port)
        program, *arguments = [local.get(word, word) for word in service["command"]]
        return (self._app.start if program == "handoff-mq" else self._app.python)(
            *arguments, **settings
        )

    async def a_refund_is_approved(self, api, *daemons):
        """Returns what the agent has streamed."""
        mail = self.start("mail")
        for name in (api, *daemons):
            self.start(name)
        said = await get_a_refund(f"http://127.0.0.1:{self._api_port}")
        await until(lambda: "Your refund is on its way" in self._app.output(mail))
        return said


def test_ports_are_on_loopback_and_what_keeps_running_has_a_health_check():
    services = compose()["services"]
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }
    one_off = {name for name, service in services.items() if "healthcheck" not in service}
    assert one_off == {"replay"}
    assert "--appendonly yes --appendfsync always" in " ".join(services["redis"]["command"])


def test_every_metrics_port_listens_outside_its_container_and_has_its_own_host_port():
    services = compose()["services"].values()
    daemons = [s for s in services if "--metrics-port" in (s.get("command") or ())]
    for daemon in daemons:
        after = dict(pairwise(daemon["command"]))
        assert after["--metrics-host"] == "0.0.0.0"
        assert [port["target"] for port in daemon["ports"]] == [int(after["--metrics-port"])]
    assert len({daemon["ports"][0]["published"] for daemon in daemons}) == len(daemons) == 4


@pytest.mark.stores("postgres")
async def test_the_example(app, store_url, broker_url):
    stack = Stack(app, compose()["services"], {"postgres": store_url, "rabbitmq": broker_url})
    assert "on its way" in await stack.a_refund_is_approved("api", "relay", "agent")
    assert await app.exit_code(stack.start("replay")) == 0


@pytest.mark.stores("postgres")
async def test_the_example_as_separate_services(app, store_url, broker_url, redis_server):
    addresses = {"postgres": store_url, "rabbitmq": broker_url, "redis": redis_server.url}
    stack = Stack(app, compose()["services"], addresses | {"transit": redis_server.url[:-1] + "3"})
    assert (
        await stack.a_refund_is_approved("separate-api", "separate-agent", "separate-relay") == ""
    )
