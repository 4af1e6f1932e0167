"""What a round was worth to each site's choice."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from crswin_nnunet.federated.records import Round, SiteRound
from crswin_nnunet.federated.settings import Federation

_IN_MEMORY_BYTES = 2**27
_TILT = 2


class Changes:
    """Each site's change of the weights, kept until the round has been validated. Large ones wait on disk."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(folder))  # noqa: SIM115
        self._sites: list[str] = []

    def add(self, site: str, change: Tensor) -> None:
        self._sites.append(site)
        np.save(self._file, change.float().numpy())

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        self._file.seek(0)
        return ((site, torch.from_numpy(np.load(self._file))) for site in self._sites)

    def close(self) -> None:
        self._file.close()


def say(cases: int, loss: float) -> float:
    """A site's weight in the validation loss that is rewarded. It falls as the site's own loss rises above the others'.

    Wrong labels give a large loss with a large gradient, and a plain mean would reward fitting them.
    """
    return cases * math.exp(-_TILT * min(max(loss, -20), 20))


def contribution(change: Tensor, share: float, gradient: Tensor) -> float:
    """How much the validation loss would rise without a site's change, to first order: leave-one-out with no reruns.

    ``gradient`` is taken after the round. Taken before, or on both sides, it rewards rates that are too high.
    """
    return -share * float(change @ gradient)


def _loss(site: SiteRound) -> float | None:
    """Under differential privacy a site reports only a noised Dice."""
    return site.loss if site.loss is not None or site.dice is None else -site.dice


def gains(settings: Federation, record: Round, previous: Round | None, sizes: Mapping[str, int]) -> dict[str, float]:
    """The gain of each site that trained, where it can be told."""
    trained = {name: site for name, site in record.sites.items() if site.steps}
    before = previous.sites if previous else {}
    if settings.reward == "contribution":
        return {name: site.contribution for name, site in trained.items() if site.contribution is not None}
    if settings.reward == "own":  # the paper's: Eq. 10 for the site's own model, less that of the model it was given
        pairs = {name: (site.own_dice, before[name].dice) for name, site in trained.items() if name in before}
        return {name: new - old for name, (new, old) in pairs.items() if new is not None and old is not None}
    losses = {name: (_loss(site), _loss(record.sites[name])) for name, site in before.items()}
    known = {name: (old, new) for name, (old, new) in losses.items() if old is not None and new is not None}
    if not known:
        return {}
    weights = [say(sizes[name], (old + new) / 2) for name, (old, new) in known.items()]
    return dict.fromkeys(trained, float(np.average([old - new for old, new in known.values()], weights=weights)))
