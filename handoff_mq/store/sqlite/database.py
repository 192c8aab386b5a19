"""A connection to a SQLite file: on a thread of its own, and never carried across a fork."""

import asyncio
import logging
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from handoff_mq.concurrency.clock import POLL
from handoff_mq.concurrency.threads import OwnThread, at_fork
from handoff_mq.errors import ConfigError, StoreBusy, StoreUnavailable

T = TypeVar("T")

log = logging.getLogger("handoff_mq")

_SQLITES_OWN_WAIT = 0.05
"""SQLite pauses longer after each try, so in a long wait newer writers would keep getting ahead."""
_CHECKPOINT_ROWS = 1500
"""More often costs more syncs. Less often, a checkpoint lasts until the next write must wait."""
_MOST_LOG_PAGES = 4000
"""At this size SQLite checkpoints inside a commit, and that commit's caller waits for it."""
_KEPT_LOG_BYTES = 32_000_000
"""A log grows for as long as a reader holds it, and SQLite would never give that space back."""
_UNAVAILABLE = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM}
_BUSY = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL}
_UNUSABLE = {
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_CORRUPT,
}


class Database:
    """One connection to a SQLite file, whose calls run in order on a thread of its own.

    Each `write` is one transaction that is synced to disk. A call raises `StoreBusy` if another
    connection holds the lock for longer than `POLL` seconds.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = OwnThread()
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._is_wal = False
        self._rows_in_log = 0
        with _registry_lock:
            _databases.add(self)
            # A forked child of `multiprocessing` runs its finalizers, but no `atexit` hook.
            if path not in _paths and (util := sys.modules.get("multiprocessing.util")):
                util.Finalize(None, leave_files_whole, exitpriority=-100)
            _paths.add(path)

    async def read(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        return await self._retry_while_busy(work, write=False)

    async def write(self, work: Callable[[sqlite3.Cursor], T]) -> T:
        return await self._retry_while_busy(work, write=True)

    def checkpoint_meanwhile(self) -> None:
        """Copy the log into the file while the caller goes on, if enough has been written.

        Call it when no write is likely to come soon, since the next would wait for it.
        """
        if self._rows_in_log >= _CHECKPOINT_ROWS:
            self._rows_in_log = 0
            self._thread.start(self._checkpoint)

    def _checkpoint(self) -> None:
        if self._connection is None:
            return  # closed meanwhile, and it must stay so
        try:
            self._attempt(lambda db: db.execute("PRAGMA wal_checkpoint").fetchall(), write=False)
        except Exception as error:  # the commits are safe in the log, and a later one tries again
            log.warning("cannot copy SQLite's log into its file: %s", error)

    async def close(self) -> None:
        def disconnect() -> None:
            with self._lock:
                self._disconnect()

        await self._thread.call(disconnect)
        self._thread.release()

    async def _retry_while_busy(self, work: Callable[[sqlite3.Cursor], T], *, write: bool) -> T:
        """Run `work`, and try again for up to `POLL` seconds while another connection has the lock.

        SQLite's own wait is not enough: it does not apply during a switch to WAL or a recovery.
        """
        give_up = time.monotonic() + POLL
        while True:
            try:
                return await self._thread.call(lambda: self._attempt(work, write))
            except StoreBusy:
                if time.monotonic() > give_up:
                    raise
            await asyncio.sleep(0.005)

    def _attempt(self, work: Callable[[sqlite3.Cursor], T], write: bool) -> T:
        with self._lock:
            try:
                connection = self._connection or self._connect()
                if not write:
                    return work(connection.cursor())
                if not self._is_wal:
                    connection.execute("PRAGMA journal_mode = WAL").fetchall()
                    self._is_wal = True
                before = connection.total_changes
                with connection:
                    result = work(connection.execute("BEGIN IMMEDIATE"))
                self._rows_in_log += connection.total_changes - before
                return result
            except sqlite3.Error as error:
                raise translate(error, self._path) from error

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigError(f"SQLite 3.35 or later is needed, not {sqlite3.sqlite_version}")
        connection = sqlite3.connect(
            self._path, timeout=_SQLITES_OWN_WAIT, isolation_level=None, check_same_thread=False
        )
        try:
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute(f"PRAGMA wal_autocheckpoint = {_MOST_LOG_PAGES}")
            connection.execute(f"PRAGMA journal_size_limit = {_KEPT_LOG_BYTES}")
        except sqlite3.Error:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def translate(error: sqlite3.Error, path: Path) -> Exception:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in _BUSY:
        return StoreBusy(f"another connection holds the write lock on {path}")
    if code in _UNAVAILABLE:
        return StoreUnavailable(f"cannot write to {path}: {error}")
    if code in _UNUSABLE:
        return ConfigError(f"cannot use {path} as the store: {error}")
    return error


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_paths: set[Path] = set()
"""The files that this process has used."""
_registry_lock = threading.Lock()
_paused: list[Database] = []


def leave_files_whole() -> None:
    """At exit, copy each log into its file, so that the file can be copied or moved alone.

    SQLite does this only for the last connection to close, and the application may leave one open.
    """
    with _registry_lock:
        for database in _databases:
            with database._lock:
                database._disconnect()
        for path in _paths:
            if os.path.exists(path) and os.path.exists(f"{os.path.realpath(path)}-wal"):
                # If this fails, the commits are safe in the log, and the next user finds them.
                with (
                    suppress(sqlite3.Error),
                    closing(sqlite3.connect(path, timeout=POLL)) as last,
                ):
                    last.execute("PRAGMA wal_checkpoint").fetchall()


def _before_fork() -> None:
    """Close every connection for the moment of a fork. Each opens again on its next use.

    A child inherits SQLite's record of which file locks are held, but not the locks. The parent
    could then take itself for the last user, and delete the write-ahead log under the child.
    """
    _registry_lock.acquire()
    _paused.extend(_databases)
    for database in _paused:
        database._lock.acquire()
        database._disconnect()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry_lock.release()


at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
at_fork(after_in_child=_paths.clear)
