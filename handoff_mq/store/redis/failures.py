"""Sorts redis-py's errors into outages, which are waited out, and mistakes in the settings."""

import ssl

from redis import exceptions

from handoff_mq.errors import ConfigError, HandoffError, StoreUnavailable
from handoff_mq.store.redis.urls import NO_CLUSTER

_OUTAGES = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.TryAgainError, OSError)
_OUTAGE_REPLIES = ("BUSY", "MISCONF", "NOREPLICAS", "LOADING")
_CLUSTER_ERRORS = (exceptions.AskError, exceptions.ClusterError, exceptions.ClusterCrossSlotError)
_DENIALS = ("ACL failure", "user executing the script", "unknown command", "unknown subcommand")
_WITHOUT_TLS = "for plain text, write redis:// with no +ssl, +tls or ssl parameters"
_MISTAKEN_REPLIES = {
    "DB index": "has no such database",
    "in cluster mode": f"is a cluster: {NO_CLUSTER}",
    "no-cluster": f"is a cluster: {NO_CLUSTER}",
    "unexpected symbol near '#'": "is too old: Redis 7 or later is needed",
    "protected mode": "is in protected mode, and takes no connection from another machine",
    "CERTIFICATE_REQUIRED": "wants a client certificate; set ssl_certfile and ssl_keyfile",
    "UNKNOWN_CA": "refused our client certificate",
    "WRONG_VERSION_NUMBER": f"does not speak TLS; {_WITHOUT_TLS}",
    "unknown command 'SENTINEL": "is not a sentinel; give a sentinel's address, or use redis://",
}
_HANG_UPS = (ConnectionResetError, BrokenPipeError, ssl.SSLError)


class Full(StoreUnavailable):
    """Redis has reached `maxmemory`."""


class Denied(ConfigError):
    """The user may not run a command, or the server has had it renamed."""


def in_our_terms(error: Exception, server: str, tried_tls: bool | None = None) -> HandoffError:
    """The error of ours that stands for one of redis-py's.

    `tried_tls` is whether the URL asks for TLS, or None if TLS cannot be the mistake.
    """
    # Redis quotes the arguments of a command that it does not know, and they may be secret.
    text = str(error).partition(", with args")[0] or type(error).__name__
    if isinstance(error, exceptions.AuthenticationError):
        return ConfigError(f"{server} refused the user name or password: {text}")
    if isinstance(cause := error.__context__, ssl.SSLCertVerificationError):
        fix = "check the host's name, or name its authority's file in ssl_ca_certs"
        return ConfigError(f"{server} failed the certificate check: {cause.verify_message}; {fix}")
    if isinstance(error, _CLUSTER_ERRORS):
        return ConfigError(f"{server} is a cluster: {NO_CLUSTER}")
    if isinstance(error, exceptions.InvalidResponse):
        return ConfigError(f"{server} does not answer as Redis does; check the port and TLS")
    for reply, mistake in _MISTAKEN_REPLIES.items():
        if reply in text:
            return ConfigError(f"{server} {mistake}")
    if isinstance(error, exceptions.NoPermissionError) or any(d in text for d in _DENIALS):
        if "unknown command" in text:
            text += "; if this is a sentinel, write redis+sentinel://host:port/service"
        return Denied(f"{server} refused a command that we need: {text}")
    if isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError):
        fix = "unless a failover is under way, use the primary's address"
        return StoreUnavailable(f"{server} is unavailable: it is a replica; {fix} ({text})")
    if isinstance(error, exceptions.OutOfMemoryError):
        return Full(f"{server} is full: {text}")
    if isinstance(error, _OUTAGES) or any(reply in text for reply in _OUTAGE_REPLIES):
        return StoreUnavailable(f"{server} is unavailable: {text}{_tls_hint(error, tried_tls)}")
    return HandoffError(f"{server} answered with an error: {text}")


def _tls_hint(error: Exception, tried_tls: bool | None) -> str:
    """A hint to add to an outage that may really be a mismatch over TLS.

    Redis meets such a mismatch with silence or by hanging up, just as a server in trouble does.
    """
    hung_up = isinstance(error.__context__, _HANG_UPS) or "closed by server" in str(error)
    if tried_tls is None or not (hung_up or isinstance(error, exceptions.TimeoutError)):
        return ""
    if tried_tls:
        return f" (the URL asks for TLS, which this port may not speak; {_WITHOUT_TLS})"
    return " (the URL does not ask for TLS, which this port may need; for TLS, write rediss://)"
