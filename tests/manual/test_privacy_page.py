"""The example of docs/privacy.md does what the page says, in a sandbox."""

import os
import sys

import pytest

from handoff_mq import ConfigError, HandoffMQ
from handoff_mq.testing import Sandbox
from tests.manual.test_order_and_limits_pages import run_page
from tests.support import raw
from tests.support.histories import KEY


async def test_the_example(monkeypatch, capsys):
    monkeypatch.setenv("SUPPORT_KEY", KEY)
    page, seen = run_page("docs/privacy.md", HandoffMQ=HandoffMQ, os=os), []
    page.tickets.consumer(lambda text: seen.append(text))
    with Sandbox(page.mq) as sandbox:
        await page.receive("Ada", "Ada's question"), await page.receive("Grace", "Grace's question")
        assert b"question" not in await raw.everything(page.mq)
        await page.forget("Ada"), await sandbox.drain()
        assert seen == ["Grace's question"] and "Grace's question" in sandbox.sent(page.tickets)
    assert "Erased 1 handoff: 1 on tickets. Live work among them: 1." in capsys.readouterr().out


def test_wrong_keys_name_their_cause(monkeypatch):
    with pytest.raises(ConfigError, match="encryption_keys must be a list"):
        HandoffMQ(encryption_keys=[KEY, ""])
    for name in ("encryption_keys", "signing_keys"):
        with pytest.raises(ConfigError, match=f"{name} is short enough to guess") as refusal:
            HandoffMQ(**{name: "hunter2"})
        assert "hunter2" not in str(refusal.value)
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(ConfigError, match=r"handoff-mq\[encryption\]"):
        HandoffMQ(encryption_keys=[KEY])
