"""Sorts asyncpg's errors into outages, which are waited out, and mistakes in the settings."""

import os
import ssl

import asyncpg

from handoff_mq.concurrency.retries import Overrun
from handoff_mq.errors import ConfigError, HandoffError, RowLocked, StoreUnavailable
from handoff_mq.storage.postgres.urls import INVALID, Address

_LOCKED = ("55P03", "40P01", "40001")
_TIME_LIMITS = {"57014": "statement_timeout", "25P04": "transaction_timeout"}
_OUTAGES = ("08", "53", "57", "58", "25006")  # connection, resources, shutdown, I/O, read-only
_MISTAKES = ("28", "3D", "3F", "42501")  # credentials, database, schema, privilege
_BAD_PARAMETERS = ("42", "22", "55P02")  # unknown name, bad value, cannot be set now
_POOLER_STATES = ("08P01", "XX000")
"""A pooler gives all refusals one SQLSTATE, so only the message tells a mistake from an outage."""
_POOLER_MISTAKES = (
    *("authentication failed", "no such database", "no such user", "startup parameter"),
    *("ssl required", "tenant or user not found", '" does not exist'),
)
_BROKEN = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError)
_TLS_CUT_SHORT = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


def of_statement(error: Exception, address: Address) -> HandoffError | None:
    """Our error for a failed statement, or None if it is no lock, outage or mistaken setting."""
    if isinstance(error, asyncpg.PostgresError):
        state = error.sqlstate or ""
        if state in _LOCKED:
            return RowLocked("another transaction holds a lock on this handoff")
        if state in _TIME_LIMITS and "user request" not in str(error):
            return Overrun(
                f"PostgreSQL at {address.shown} cancelled a statement that ran past "
                f"{_TIME_LIMITS[state]}; raise that for this role, or store less at once"
            )
        words = str(error).lower() if state in _POOLER_STATES else ""
        if state.startswith(_MISTAKES) or any(phrase in words for phrase in _POOLER_MISTAKES):
            return mistake(address, f"refused: {error}")
        return _outage(address, error) if state.startswith(_OUTAGES) else None
    return _outage(address, error) if isinstance(error, _BROKEN) else None


def of_connecting(error: Exception, address: Address) -> HandoffError:
    """Our error for a failed connection. Whatever is not a known mistake counts as an outage."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return mistake(
            address,
            f"failed the certificate check: {error.verify_message}; sslrootcert must name the file "
            "of the authority that signed it, and the host must be one that the certificate names",
        )
    if isinstance(error, asyncpg.ClientConfigurationError):
        return mistake(address, f"is not a valid PostgreSQL URL: {error}")
    if isinstance(error, ValueError | OverflowError | IndexError):
        return ConfigError(INVALID)  # The error's own text may quote part of a password.
    if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
        for name, path in address.files.items():
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                return mistake(address, f"needs {name}={path}, which is not a readable file")
    if isinstance(error, ssl.SSLError) and not isinstance(error, _TLS_CUT_SHORT):
        suspects = ", ".join(["sslmode", *address.files])
        return mistake(address, f"cannot be reached over TLS; check {suspects}: {error}")
    if "rejected SSL upgrade" in str(error):
        return mistake(address, "does not offer TLS, which sslmode or ssl in the URL requires")
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return read_only(address)
    if (getattr(error, "sqlstate", None) or "").startswith(_BAD_PARAMETERS):
        return mistake(address, f"refused: {error}")
    return of_statement(error, address) or _outage(address, error)


def mistake(address: Address, what: str) -> ConfigError:
    return ConfigError(" ".join(f"PostgreSQL at {address.shown} {what}".split()))


def read_only(address: Address) -> StoreUnavailable:
    return StoreUnavailable(
        f"PostgreSQL at {address.shown} is unavailable: it is read-only "
        "(a standby, or default_transaction_read_only is on for the server, database or role)"
    )


def _outage(address: Address, error: Exception) -> StoreUnavailable:
    cause = " ".join(str(error).split()) or type(error).__name__
    return StoreUnavailable(f"PostgreSQL at {address.shown} is unavailable: {cause}")
