"""Sums of vectors under CKKS, with the keys and scheme of FLARE's ``HEBuilder``. The sites share one secret key.

The server has no key, so a site must decrypt the sum for it. Two things keep that site from being misused:

- Values lie on a grid far coarser than CKKS's error, so decryption is exact. The error would give away the key
  (Li and Micciancio, Eurocrypt 2021).
- Each vector comes with a secret linear checksum under a one-time mask. Checksums add up as the vectors do, so a site
  can tell whose vectors a ciphertext sums, and the server cannot pass one vector off as a sum.
"""

import hashlib
import hmac
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.messages import Receipt, Refusal
from crswin_nnunet.federated.privacy.errors import require
from crswin_nnunet.federated.privacy.settings import CKKS_PARAMETERS
from crswin_nnunet.files import atomic_file

Ciphertext = dict[str, Tensor]  # the bytes of all blocks, and the length of each
GRID = 2.0**-24  # CKKS's error is about 2^-33
_LARGEST = 2.0**18
_SLOTS = CKKS_PARAMETERS["poly_modulus_degree"] // 2
_MODULUS = 2**64


def _tenseal() -> Any:
    require("tenseal", "Secure aggregation")
    import tenseal

    return tenseal


def _new_context() -> Any:
    tenseal = _tenseal()
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS,
        poly_modulus_degree=CKKS_PARAMETERS["poly_modulus_degree"],
        coeff_mod_bit_sizes=CKKS_PARAMETERS["coeff_mod_bit_sizes"],
        encryption_type=tenseal.ENCRYPTION_TYPE.SYMMETRIC,
        n_threads=1,
    )
    context.global_scale = 2 ** CKKS_PARAMETERS["scale_bits"]
    return context


def write_key(target: Path) -> None:
    """A new secret for the sites of one machine, in the format of a FLARE kit's."""
    with atomic_file(target) as partial:
        partial.touch(mode=0o600)
        partial.write_bytes(_new_context().serialize(save_secret_key=True))


def _packed(blocks: Sequence[Any]) -> Ciphertext:
    parts = [block.serialize() for block in blocks]
    data = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
    return {"ciphertext": data, "lengths": torch.tensor([len(part) for part in parts])}


def _unpacked(ciphertext: Ciphertext, context: Any, size: int) -> list[Any]:
    read = _tenseal().ckks_vector_from
    try:
        parts = ciphertext["ciphertext"].split(ciphertext["lengths"].tolist())
        blocks = [read(context, part.numpy().tobytes()) for part in parts]
        sizes = [block.size() for block in blocks]
    except (KeyError, RuntimeError, TypeError, ValueError):
        raise Refusal("the ciphertext is damaged") from None
    if sizes != [min(_SLOTS, size - start) for start in range(0, size, _SLOTS)]:
        raise Refusal("the ciphertext is not of the model's size")
    return blocks


class EncryptedSum:
    """The server's part."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._context = _new_context()  # only for the scheme's parameters: its key is not the sites'
        self._blocks: list[Any] = []

    def add(self, ciphertext: Ciphertext) -> None:
        """An unusable ciphertext raises ``Refusal``, unadded."""
        blocks = _unpacked(ciphertext, self._context, self._size)
        try:
            for block, total in zip(blocks, self._blocks, strict=False):
                block.add_(total)
        except (RuntimeError, ValueError):
            raise Refusal("the ciphertext has other parameters than the other sites'") from None
        self._blocks = blocks

    def ciphertext(self) -> Ciphertext:
        return _packed(self._blocks)


class SiteKey:
    """A site's part. ``subject`` says what a vector is about, and only vectors with one subject have a valid sum."""

    def __init__(self, path: Path) -> None:
        tenseal = _tenseal()
        content = path.read_bytes()
        try:
            self._context = tenseal.context_from(content, n_threads=1)
        except (RuntimeError, ValueError):
            raise CrswinError(f"{path} is not a CKKS key. Copy the site's kit again.") from None
        if not self._context.has_secret_key():
            raise CrswinError(f"{path} holds no secret key, so it is the server's. Use the one in the site's kit.")
        self._secret = hashlib.sha256(content).digest()

    def seal(self, vector: NDArray[np.float64], weight: float, subject: bytes, site: str) -> tuple[Ciphertext, Receipt]:
        """Encrypt ``weight`` times ``vector``."""
        if not weight * np.abs(vector).max() < _LARGEST:
            raise Refusal("its update is not finite, or too large to encrypt")
        steps = np.rint(vector * (weight / GRID))
        encrypt = _tenseal().ckks_vector
        blocks = [
            encrypt(self._context, (steps[at : at + _SLOTS] * GRID).tolist()) for at in range(0, len(steps), _SLOTS)
        ]
        unsigned = Receipt(site=site, weight=weight, nonce=secrets.token_hex(16), checksum=0)
        checksum = (self._checksum(steps) + self._mask(unsigned, subject)) % _MODULUS
        return _packed(blocks), unsigned.model_copy(update={"checksum": checksum})

    def open(
        self, ciphertext: Ciphertext, size: int, subject: bytes, receipts: Sequence[Receipt]
    ) -> NDArray[np.float64]:
        """Decrypt the sum of the vectors that have these receipts. Anything else raises ``Refusal``."""
        values = np.concatenate([block.decrypt() for block in _unpacked(ciphertext, self._context, size)])
        steps = np.rint(np.nan_to_num(values).clip(-2 * _LARGEST, 2 * _LARGEST) / GRID)
        claimed = sum(receipt.checksum - self._mask(receipt, subject) for receipt in receipts) % _MODULUS
        if self._checksum(steps) != claimed:
            raise Refusal("the ciphertext is not the sum of these sites' updates, or the sites have different keys")
        return steps * GRID

    def _checksum(self, steps: NDArray[np.float64]) -> int:
        factors = np.random.PCG64(int.from_bytes(self._digest(b"factors"))).random_raw(len(steps))
        return int(factors @ steps.astype(np.int64).view(np.uint64))  # wraps round, which is the modulus

    def _mask(self, receipt: Receipt, subject: bytes) -> int:
        return int.from_bytes(self._digest(subject + receipt.model_dump_json(exclude={"checksum"}).encode()))

    def _digest(self, text: bytes) -> bytes:
        return hmac.digest(self._secret, text, "sha256")
