"""Turns the `broker` setting into URLs that the driver reads as the user meant them."""

import base64
import re
import ssl

from yarl import URL

from handoff_mq.errors import ConfigError
from handoff_mq.settings import redact, whole_number

_HEARTBEAT = "10"
_CELERY_SCHEMES = {"pyamqp": "amqp", "librabbitmq": "amqp"}
_CERTIFICATES = ("cafile", "capath", "cadata", "certfile", "keyfile")
_PARAMETERS = {*_CERTIFICATES, "no_verify_ssl", "heartbeat", "name", "auth", "timeout"}
_PARAMETERS |= {"interleave", "happy_eyeballs_delay"}
_HARMLESS = {"connection_attempts", "retry_delay", "channel_max", "frame_max", "locale", "ssl"}
_HARMLESS |= {f"{what}_timeout" for what in ("connection", "blocked_connection", "socket", "stack")}
"""These tune other clients, such as pika, and change nothing that a handoff depends on."""


def parse_broker(broker: str) -> list[URL]:
    """One URL for each node of a cluster. Commas separate them, or semicolons as in Celery."""
    addresses = re.split(r"(?i)\s*[,;]\s*(?=(?:amqps?|pyamqp|librabbitmq)://)", broker.strip())
    return [_with_parameters(_parse(address)) for address in addresses]


def _parse(address: str) -> URL:
    invalid = ConfigError(
        f"{redact(address)} is not a valid AMQP URL; check its host and port, and percent-encode "
        "any of / ? # @ [ ] in its user, password or virtual host"
    )
    try:
        url = URL(address)
        (url.host or "").encode("idna")  # The resolver would raise this for a host such as a..b.
    except ValueError:
        raise invalid from None
    # A bare / ? or # in a password ends the host early, and leaves the real host further on.
    is_cut_short = url.password is None and re.search(r"://.*:.*@", address)
    if is_cut_short or any("@" in part for part in (url.fragment, *url.query)):
        raise invalid
    if not url.host:
        raise ConfigError(f"{redact(address)} names no host")
    return url.with_scheme(_CELERY_SCHEMES.get(url.scheme, url.scheme))


def _with_parameters(url: URL) -> URL:
    """Keeps the parameters that the driver reads, once it is clear that it can use them."""
    where = redact(str(url))
    if url.scheme == "amqp" and url.query.get("ssl", "0").lower() not in ("0", "false", "no"):
        raise ConfigError(f"ssl= in {where} would not encrypt anything; use amqps:// instead")
    if unknown := sorted(set(url.query) - _PARAMETERS - _HARMLESS):
        raise ConfigError(
            f"{where} has parameters that cannot be honoured: {', '.join(unknown)}; "
            f"remove them, or use one of {', '.join(sorted(_PARAMETERS))}"
        )
    query = {name: url.query[name] for name in url.query if name in _PARAMETERS}
    heartbeat = query.setdefault("heartbeat", _HEARTBEAT)
    whole_number(heartbeat, f"heartbeat= in {where}", least=0, most=65_535)
    if url.scheme == "amqps" and (given := [name for name in _CERTIFICATES if name in query]):
        try:
            _load_certificates(query)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot load {' or '.join(given)} of {where}: {error}") from None
    return url.with_query(query)


def _load_certificates(query: dict[str, str]) -> None:
    """Load the files now, since a bad one would look like an outage when the driver connects."""
    context = ssl.create_default_context(
        cafile=query.get("cafile"),
        capath=query.get("capath"),
        cadata=base64.b64decode(query.get("cadata", "")) or None,
    )
    if query.get("certfile"):
        context.load_cert_chain(query["certfile"], query.get("keyfile"))
