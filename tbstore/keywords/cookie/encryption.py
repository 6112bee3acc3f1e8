"""Authenticated encryption of the cookie, with key rotation."""

import base64
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tbstore.errors import TbstoreError
from tbstore.keywords.defaults import KEYS_VARIABLE

TAG_BYTES = 16
MIN_KEY_LENGTH = 32


def generate_key() -> str:
    return secrets.token_urlsafe(32)


def _encode_base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _create_cipher(key: str) -> AESSIV:
    return AESSIV(HKDF(SHA256(), length=64, salt=None, info=b"tbstore cookie").derive(key.encode()))


class KeyRing:
    """Encrypts with the first key, and decrypts with any.

    AES-SIV (RFC 5297) needs no nonce. So a cookie update is deterministic, and there is no nonce to reuse.
    """

    def __init__(self, keys: str | Sequence[str] | None = None) -> None:
        """`keys` is a sequence or a comma-separated string, and defaults to the variable TBSTORE_COOKIE_KEYS."""
        if keys is None:
            keys = os.environ.get(KEYS_VARIABLE, "")
        if isinstance(keys, str):
            keys = keys.split(",")
        keys = [key.strip() for key in keys if key.strip()]
        hint = f"Generate one with `tbstore keywords new-key`, and put it in {KEYS_VARIABLE}."
        if not keys:
            raise TbstoreError(f"Cookies need a secret key, and there is no default. {hint}")
        min_length = min(map(len, keys))
        if min_length < MIN_KEY_LENGTH:
            raise TbstoreError(f"A cookie key must have at least {MIN_KEY_LENGTH} characters; got {min_length}. {hint}")
        self._ciphers = list(map(_create_cipher, keys))

    def encrypt_payload(self, payload: bytes, associated_data: str) -> str:
        """Return the ciphertext in URL-safe Base64. It authenticates `associated_data` without containing it."""
        return _encode_base64(self._ciphers[0].encrypt(payload, [associated_data.encode()]))

    def decrypt_payload(self, token: str, associated_data: str) -> bytes | None:
        """Return the payload, or None unless `encrypt_payload` with one of the keys returned exactly `token`."""
        try:
            ciphertext = base64.urlsafe_b64decode(token + "==")
        except ValueError:
            return None
        if _encode_base64(ciphertext) != token:  # The decoder ignores invalid characters.
            return None
        for cipher in self._ciphers:
            with suppress(InvalidTag):
                return cipher.decrypt(ciphertext, [associated_data.encode()])
        return None
