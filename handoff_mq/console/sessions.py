"""Tokens, and the cookies that stand for them. Any of an application's processes can check one."""

import hmac
import time
from enum import StrEnum

from handoff_mq.errors import ConfigError
from handoff_mq.records import stored
from handoff_mq.records.cells import Cell, board
from handoff_mq.records.names import new_id
from handoff_mq.store import notes
from handoff_mq.store.repository import CurrentRepository

SESSION_SECONDS = 12 * 3600
_SIGNED_OUT = board(stored.SIGNED_OUT_BOARD)


class Role(StrEnum):
    """What a visitor may do."""

    OPERATOR = "operator"
    READER = "reader"


class Sessions:
    """A cookie is its id, its end, and a signature of both by the token that it stands for."""

    def __init__(
        self, repository: CurrentRepository, token: str | None, read_only_token: str | None
    ) -> None:
        if token and token == read_only_token:
            raise ConfigError("the console's read-only token must differ from its token")
        self._repository = repository
        given = {Role.OPERATOR: token, Role.READER: read_only_token}
        self._tokens = {role: text.encode() for role, text in given.items() if text}

    @property
    def are_needed(self) -> bool:
        return bool(self._tokens)

    def role_of_token(self, given: bytes) -> Role | None:
        matches = [r for r, token in self._tokens.items() if hmac.compare_digest(given, token)]
        return matches[0] if matches else None

    def begin(self, role: Role) -> str:
        return self._signed(role, f"{new_id()}.{int(time.time()) + SESSION_SECONDS}")

    async def role_of_cookie(self, cookie: str) -> Role | None:
        if (role := self._signer(cookie)) is None:
            return None
        session_id, end, _ = cookie.split(".")
        is_over = time.time() >= int(end) or await self._repository().rows([session_id])
        return None if is_over else role

    async def end(self, cookie: str) -> None:
        """In the store, so that a copy of the cookie is of no use in any process."""
        if self._signer(cookie):
            ended = Cell(_SIGNED_OUT, cookie.partition(".")[0])
            await notes.post(self._repository(), notes.Note(ended, None, SESSION_SECONDS * 1000))

    def _signer(self, cookie: str) -> Role | None:
        given, content = cookie.encode(errors="replace"), cookie.rpartition(".")[0]
        for role in self._tokens if cookie.isascii() else ():
            if hmac.compare_digest(given, self._signed(role, content).encode()):
                return role
        return None

    def _signed(self, role: Role, content: str) -> str:
        return f"{content}.{hmac.new(self._tokens[role], content.encode(), 'sha256').hexdigest()}"
