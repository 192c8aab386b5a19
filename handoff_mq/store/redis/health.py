"""What a Redis server will tell of its durability and its memory."""

from typing import Any

from redis.asyncio import Redis

from handoff_mq.errors import HandoffError, StoreUnavailable
from handoff_mq.store.port import Finding
from handoff_mq.store.redis.client import Client
from handoff_mq.store.redis.failures import Denied, Full

_DURABILITY_SETTINGS = (
    "appendonly",
    "appendfsync",
    "no-appendfsync-on-rewrite",
    "maxmemory-policy",
)
_NEARLY_FULL = 0.9
_MAKE_ROOM = "raise maxmemory, run more workers, or prune finished work"


async def durability(client: Client, redis: Redis) -> list[Finding]:
    """What INFO or CONFIG shows. A setting that both hide is no fault."""
    info, config = await _info(client, redis) or {}, await _config(client, redis)
    if info.get("loading"):  # until it has read its append-only file, it says that it has none
        raise StoreUnavailable("Redis is still loading its data")
    has_log = {1: "yes", 0: "no"}.get(info.get("aof_enabled", -1), config.get("appendonly"))
    policy = info.get("maxmemory_policy", config.get("maxmemory-policy"))
    fsync, findings = config.get("appendfsync"), []
    if has_log == "no":
        problem = "Redis has no append-only file, so a restart can lose handoffs"
        findings.append(Finding(problem, "set appendonly yes and appendfsync always"))
    elif not (has_log and fsync):
        denied = "CONFIG is" if info else "INFO and CONFIG are"
        problem = f"cannot tell whether Redis syncs every commit, because {denied} denied"
        fix = "see that it has appendonly yes, appendfsync always and maxmemory-policy noeviction"
        findings.append(Finding(problem, fix, is_fault=False))
    elif fsync != "always":
        problem = f"Redis's appendfsync is {fsync}, so a power cut can lose recent handoffs"
        findings.append(Finding(problem, "set appendfsync always"))
    elif config.get("no-appendfsync-on-rewrite") == "yes":
        problem = "Redis does not sync during a rewrite, so a power cut can lose recent handoffs"
        findings.append(Finding(problem, "set no-appendfsync-on-rewrite no"))
    # Our keys have no TTL, so the volatile-* policies pass them over.
    if str(policy).startswith("allkeys"):
        problem = f"Redis can evict handoffs under the policy {policy}"
        findings.append(Finding(problem, "set maxmemory-policy noeviction"))
    return findings


async def memory(client: Client) -> list[Finding]:
    """Findings for a Redis that is full or nearly so.

    A full Redis refuses the trial script as it would a send, so we can tell even without INFO.
    """
    try:
        await client.call(client.redis.register_script("#!lua\nreturn 1")())
    except Full:
        problem = "Redis is full: it has reached maxmemory, and refuses new sends"
        return [Finding(problem, _MAKE_ROOM, "memory")]
    if (info := await _info(client, client.redis)) is None:
        problem = "Redis is not full; cannot tell how much room is left, because INFO is denied"
        return [Finding(problem, "", "memory", is_fault=False)]
    if (most := info.get("maxmemory")) and (share := info["used_memory"] / most) >= _NEARLY_FULL:
        problem = f"Redis is nearly full: it uses {share:.0%} of maxmemory"
        return [Finding(problem, _MAKE_ROOM, "memory")]
    return []


async def _info(client: Client, redis: Redis) -> dict[str, Any] | None:
    try:
        return dict(await client.call(redis.info()))
    except Denied:
        return None


async def _config(client: Client, redis: Redis) -> dict[str, Any]:
    try:
        return dict(await client.call(redis.config_get(*_DURABILITY_SETTINGS)))
    except StoreUnavailable:
        raise
    except HandoffError:
        return {}  # Each provider refuses CONFIG in words of its own.
