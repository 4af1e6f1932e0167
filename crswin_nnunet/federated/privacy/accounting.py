"""Epsilon from noise and noise from epsilon, by Opacus's Rényi accountant.

Opacus only counts here. Its per-sample gradients are wrong on nnU-Net's networks, which register modules twice.
"""

import functools
import logging
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from crswin_nnunet.federated.privacy.errors import require

_NOISE_RANGE = (1e-8, 1e6)
_NOISE_TOLERANCE = 1e-3


class Charge(NamedTuple):
    """``times`` Gaussian releases that each hold a patient with probability ``rate``. ``noise`` is in sensitivities."""

    noise: float
    rate: float = 1.0
    times: int = 1


@functools.cache
def _accountants() -> Any:
    require("opacus", "Differential privacy")
    # Importing Opacus sends all libraries' log messages to the terminal, unless the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from opacus import accountants
    finally:
        logging.root.removeHandler(placeholder)
    return accountants


def _orders() -> list[float]:
    return _accountants().RDPAccountant.DEFAULT_ALPHAS


@functools.lru_cache(maxsize=4096)  # one takes up to 0.2 s, and the ledger asks for the same ones in every round
def _divergences(noise: float, rate: float) -> NDArray[np.float64]:
    return _accountants().analysis.rdp.compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_orders())


def epsilon_of(charges: Iterable[Charge], delta: float) -> float:
    divergences = [charge.times * _divergences(charge.noise, charge.rate) for charge in charges]
    if not divergences:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # that more orders might give a lower bound; this one holds
        return float(
            _accountants().analysis.rdp.get_privacy_spent(orders=_orders(), rdp=sum(divergences), delta=delta)[0]
        )


def within(epsilon: float, limit: float) -> bool:
    """Sums in another order differ in their last digits."""
    return epsilon <= limit * (1 + 1e-9)


def noise_for(epsilon: float, delta: float, rate: float = 1.0, times: int = 1, beside: Iterable[Charge] = ()) -> float:
    """The least noise, to 0.2%, with which these releases and those ``beside`` them stay within ``epsilon``.

    It is infinite if none does.
    """
    others = list(beside)

    def excess(log_noise: float, rate: float) -> float:
        return math.log(max(epsilon_of([*others, Charge(math.exp(log_noise), rate, times)], delta), 1e-9) / epsilon)

    def search(low: float, high: float, rate: float) -> float:
        if excess(low, rate) <= 0:
            return low
        return brentq(excess, low, high, args=(rate,), xtol=_NOISE_TOLERANCE / 2) + _NOISE_TOLERANCE

    low, high = map(math.log, _NOISE_RANGE)
    if excess(high, 1.0) > 0:
        return math.inf
    # Without sampling the accountant is a formula. Sampling saves at most its rate, which bounds the slow search.
    unsampled = search(low, high, 1.0)
    return math.exp(search(unsampled + math.log(rate / 2), unsampled, rate))
