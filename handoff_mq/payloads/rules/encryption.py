"""AES-256-GCM over what we store, and keyed hashes. With no keys, bytes pass as they are.

Each of `encryption_keys` gives one data key. A value is encrypted with a key of its own, made from
the data key and a random salt, so there is no limit to how many values one data key may serve.
"""

import hmac
import os
import zlib
from collections.abc import Sequence
from typing import Any

from handoff_mq.errors import ConfigError, MissingKey
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Reason, Refused

MAGIC = b"\xffHMQ"
_ID_BYTES, _HEADER_BYTES, _SALT_BYTES, _TAG_BYTES = 4, 12, 16, 16
OVERHEAD = _HEADER_BYTES + _SALT_BYTES + _TAG_BYTES
_NONCE = bytes(12)


def _derive(key: bytes, purpose: bytes) -> bytes:
    return hmac.digest(key, purpose, "sha256")


def _header(key_id: bytes) -> bytes:
    """The start of encrypted bytes. Its checksum tells a damaged id from a key that is missing."""
    return MAGIC + key_id + zlib.crc32(MAGIC + key_id).to_bytes(4)


def key_id_of(data: bytes) -> bytes:
    """The id of the key that has encrypted these bytes, or empty if they are plain."""
    key_id = data[len(MAGIC) : len(MAGIC) + _ID_BYTES]
    return key_id if data.startswith(MAGIC) and data.startswith(_header(key_id)) else b""


class Cipher:
    """Writes with the first key, and reads with any that it has been given or has learned."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self.data_keys: dict[bytes, bytes] = {}
        for key in keys:
            self.learn(_derive(key, b"handoff_mq data key"))
        self.key_id = next(iter(self.data_keys), b"")
        if keys:
            try:
                from cryptography.exceptions import InvalidTag
                from cryptography.hazmat.primitives import ciphers
                from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            except ImportError as error:
                fix = "pip install 'handoff-mq[encryption]'"
                raise ConfigError(f"encryption_keys needs cryptography: {fix}") from error
            self._aead, self._invalid, self._ciphers = AESGCM, InvalidTag, ciphers

    def learn(self, data_key: bytes) -> None:
        """Adds a data key. The dict is replaced, since another thread may be iterating over it."""
        self.data_keys = {**self.data_keys, _derive(data_key, b"id")[:_ID_BYTES]: data_key}

    def require(self, key_id: bytes) -> bytes:
        if key_id not in self.data_keys:
            raise MissingKey(key_id, has_keys=bool(self.key_id))
        return self.data_keys[key_id]

    def encrypt(self, part: PartKey, data: bytes) -> bytes:
        if not self.key_id:
            return data
        start = _header(self.key_id) + os.urandom(_SALT_BYTES)
        aead = self._aead(_derive(self.data_keys[self.key_id], start))
        return start + aead.encrypt(_NONCE, data, "/".join(part).encode())

    def decrypt(self, part: PartKey, data: bytes, is_required: object = False) -> bytes:
        """Plain bytes pass, unless encryption `is_required`. Raises `Refused` or `MissingKey`."""
        if not (key_id := key_id_of(data)):
            if is_required:
                detail = "plain or damaged bytes are in the place of encrypted ones"
                raise Refused(Reason.CHECKSUM_MISMATCH, detail)
            return data
        key = _derive(self.require(key_id), data[: _HEADER_BYTES + _SALT_BYTES])
        try:
            body = memoryview(data)[_HEADER_BYTES + _SALT_BYTES :]
            return self._aead(key).decrypt(_NONCE, body, "/".join(part).encode())
        except self._invalid:
            detail = "encrypted bytes have been changed, or moved from another place"
            raise Refused(Reason.CHECKSUM_MISMATCH, detail) from None

    def keyed(self, sha256: bytes, key_id: bytes | None = None) -> bytes:
        """What is stored in the place of a checksum, since a plain one confirms a guess."""
        key_id = self.key_id if key_id is None else key_id
        return _derive(self.require(key_id), b"hash" + sha256) if key_id else sha256

    def is_hash_of(self, stored: bytes, sha256: bytes) -> bool:
        """Whether `stored` is this checksum: plain, or keyed with any of our keys."""
        return stored == sha256 or any(stored == self.keyed(sha256, k) for k in self.data_keys)

    def keyed_subject(self, plain: str) -> str:
        """What is stored in the place of a subject's hash.

        It is one AES block and no HMAC, as a chain hands its subject on across a change of keys,
        and `is_same_subject` must then compare two stored forms.
        """
        return self._aes_block(plain, self.key_id) if plain and self.key_id else plain

    def subject_forms(self, plain: str) -> list[str]:
        """Each form in which a subject's hash may have been stored."""
        return [plain, *(self._aes_block(plain, key_id) for key_id in self.data_keys)]

    def is_same_subject(self, one: str, other: str) -> bool:
        if one == other or not (one and other):
            return one == other
        ones, others = (
            {form, *(self._aes_block(form, key_id, back=True) for key_id in self.data_keys)}
            for form in (one, other)
        )
        return not ones.isdisjoint(others)

    def _aes_block(self, block: str, key_id: bytes, *, back: bool = False) -> str:
        ciphers: Any = self._ciphers
        key = ciphers.algorithms.AES(_derive(self.data_keys[key_id], b"subject"))
        aes = ciphers.Cipher(key, ciphers.modes.ECB())
        return str(
            (aes.decryptor() if back else aes.encryptor()).update(bytes.fromhex(block)).hex()
        )


PLAIN = Cipher()
