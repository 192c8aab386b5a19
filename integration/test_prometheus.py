"""The shipped rules, run by `promtool` on what a troubled process really exports."""

import subprocess

import yaml
from prometheus_client.parser import text_string_to_metric_families

from handoff_mq.admin.alerts import RULES
from integration import servers
from integration.conftest import require
from tests.support.apps import App
from tests.support.docs import ROOT

RULE_FILE = ROOT / "handoff_mq/telemetry/alerts.yml"
TROUBLED = """
    from prometheus_client import generate_latest
    from handoff_mq.cli import telemetry
    from handoff_mq.testing import Sandbox
    from tests.support.trouble import every_alert

    async def main():
        with Sandbox(mq) as sandbox:
            async with every_alert(mq, sandbox):
                pathlib.Path("scrape").write_bytes(generate_latest())

    telemetry.set_up("test", prometheus=True)
    asyncio.run(main())
"""


def series(scrape):
    """Quiet for 6 minutes, and from then on like the scrape, minute after minute."""
    for family in text_string_to_metric_families(scrape):
        for name, labels, value, *_ in family.samples:
            if "channel" in labels:
                shown = ",".join(f'{k}="{v}"' for k, v in labels.items() if k in ("channel", "le"))
                growth = 0 if family.type == "gauge" else value
                yield {"series": f"{name}{{{shown}}}", "values": f"0+0x6 {value}+{growth}x9"}


async def test_every_rule_fires_on_the_names_that_are_exported(tmp_path):
    promtool = require(lambda: servers.find("promtool"))
    with App(tmp_path, max_state_bytes=10_000) as app:
        app.configure(lease="10m")
        app.write(TROUBLED)
        assert await app.exit_code(app.python("app.py", PYTHONPATH=str(ROOT))) == 0

    def firing(selector, minute, count):
        expression = f'count(ALERTS{{alertstate="firing",{selector}}}) or vector(0)'
        return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": [{"value": count}]}

    checks = [firing('alertname=~".+"', 5, 0)] + [
        firing(f'alertname="{name}",channel="{name}",severity="{severity}"', 14, 1)
        for name, severity, *_ in RULES
    ]
    inputs = list(series((tmp_path / "scrape").read_text()))
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(RULE_FILE)], "tests": [test]}))
    done = subprocess.run([promtool, "test", "rules", tmp_path / "test.yml"], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_the_rules_say_what_status_says():
    [group] = yaml.safe_load(RULE_FILE.read_text())["groups"]
    for shipped, rule in zip(group["rules"], RULES, strict=True):
        assert (shipped["alert"], shipped["annotations"]["summary"]) == (rule.name, rule.advice)
        assert str(rule.above) in shipped["expr"].rpartition(">")[2]
