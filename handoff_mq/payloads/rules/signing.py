"""HMAC-SHA-256 over what we write. The first key signs and all verify; no keys, no checks."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeVar

import cbor2

from handoff_mq.records import stored
from handoff_mq.records.envelope import PayloadRef
from handoff_mq.records.status import Reason, Refused


class Signable(Protocol):
    """An envelope or a receipt, which carries its own signature."""

    @property
    def signature(self) -> bytes: ...

    @property
    def purpose(self) -> str: ...

    def to_map(self) -> dict[str, Any]: ...

    def _replace(self, *, signature: bytes) -> Self: ...


S = TypeVar("S", bound=Signable)


def signed_bytes(purpose: str, content: object) -> bytes:
    """The bytes to sign. The purpose keeps one kind of signature from passing for another."""
    return cbor2.dumps([purpose, content], canonical=True)


def digest(item: Signable) -> bytes:
    """Names an item exactly, signature included, however its sender happened to encode it."""
    return hashlib.sha256(cbor2.dumps(item.to_map(), canonical=True)).digest()


def _content(item: Signable) -> tuple[str, object]:
    return item.purpose, item._replace(signature=b"").to_map()


def _ref_content(handoff_id: str, role: str, checkpoint: PayloadRef) -> tuple[str, object]:
    content = [handoff_id, role, checkpoint.sha256, checkpoint.size, checkpoint.version]
    return stored.CHECKPOINT_PURPOSE, content


class Signer:
    """Signs with the first key, and accepts any of them, so that keys can be rotated."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = keys
        self.has_keys = bool(keys)
        self.key_ids = [hmac.digest(key, b"handoff_mq key id", "sha256")[:4] for key in keys]
        self.lacking_key = b""
        """The id of the key that the store was last seen to be signed with, if we lack it."""

    def signature(self, purpose: str, content: object) -> bytes:
        if not self._keys:
            return b""
        return hmac.digest(self._keys[0], signed_bytes(purpose, content), "sha256")

    def require(self, signature: bytes, purpose: str, content: object) -> None:
        if not self._keys:
            return
        data = signed_bytes(purpose, content)
        if not signature:
            detail = f"the {purpose} is not signed, and signing_keys is set here"
        elif any(
            hmac.compare_digest(signature, hmac.digest(k, data, "sha256")) for k in self._keys
        ):
            return
        else:
            detail = f"the {purpose} was altered, or signed with a key that is not in signing_keys"
        raise Refused(Reason.BAD_SIGNATURE, detail)

    def sign(self, item: S) -> S:
        if not (self._keys or item.signature):
            return item
        return item._replace(signature=self.signature(*_content(item)))

    def verify(self, item: Signable) -> None:
        """Raises `Refused`."""
        if self._keys:
            self.require(item.signature, *_content(item))

    def sign_ref(self, handoff_id: str, role: str, checkpoint: PayloadRef) -> PayloadRef:
        signature = self.signature(*_ref_content(handoff_id, role, checkpoint))
        return PayloadRef(checkpoint.sha256, checkpoint.size, checkpoint.version, signature)

    def verify_ref(self, handoff_id: str, role: str, checkpoint: PayloadRef) -> None:
        self.require(checkpoint.signature, *_ref_content(handoff_id, role, checkpoint))

    def amend(self, old: S, new: S) -> S:
        """Sign a change, but never so as to vouch for what was not ours. Raises `Refused`."""
        if old.signature and not self._keys:
            raise Refused(Reason.BAD_SIGNATURE, "it is signed, so changing it needs signing_keys")
        self.verify(old)
        return self.sign(new)
