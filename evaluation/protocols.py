"""The official scorers of the BraTS editions, as rows of data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Literal

from crswin_nnunet.brats.editions import CONVENTIONS, Convention
from crswin_nnunet.errors import CrswinError

REJECTED_HD95 = 374.0  # what the organisers of 2021 give a case that they cannot score


class Lesions(Enum):
    """How masks are split into lesions, and how those are matched."""

    NONE = auto()
    DILATED_REFERENCE = auto()  # 2023: the prediction is split into plain components
    DILATED_BOTH = auto()  # 2024, 2025: also filters the prediction, and merges across tissues
    ONE_TO_ONE = auto()  # 2026: plain components, assigned by best total Dice


@dataclass(frozen=True)
class Region:
    name: str
    dilation: int = 0
    small_mm3: float = 0  # lesions up to this volume are not scored
    partners: tuple["Region", ...] = ()  # lesions that touch the same lesion of a partner are merged


@dataclass(frozen=True)
class Protocol:
    name: str
    convention: Convention
    regions: tuple[Region, ...]
    ranked: tuple[str, ...]
    lesions: Lesions = Lesions.NONE
    hd95: Literal["pooled", "surfel"] = "surfel"
    penalty: float | None = 374.0  # HD95 of a miss; None is the image's diagonal in voxels
    tolerances: Mapping[str, float] = field(default_factory=dict)  # NSD column: tolerance
    filter_unit: Literal["voxels", "mm3"] = "voxels"  # in which small_mm3 is applied to predicted lesions
    charges_false_positives: bool = True
    detection_dice: float | None = None  # 2026 MET: a matched lesion counts as detected from this Dice on
    checked: bool = True  # compared with the official scorer's output

    def penalty_for(self, shape: Sequence[int]) -> float:
        return math.hypot(*shape) if self.penalty is None else self.penalty

    def rejection_penalty(self, shape: Sequence[int] | None) -> float:
        """The HD95 of a case that cannot be scored. ``shape`` is None if even its reference is unreadable."""
        if self.penalty is None and (shape is None or self.lesions is Lesions.NONE):
            return REJECTED_HD95
        return self.penalty_for(shape or ())

    @property
    def region_names(self) -> list[str]:
        return [region.name for region in self.regions]

    @property
    def headline(self) -> tuple[str, ...]:
        """The scores to show first: the ranked ones, then whole-region Dice and HD95."""
        return tuple(dict.fromkeys((*self.ranked, "dice", "hd95")))


_ADULT = "ET TC WT"
_PAEDIATRIC = "ET TC WT NETC CC ED"
_LESIONWISE = ("lesionwise_dice", "lesionwise_hd95")


def _regions(names: str, dilation: int = 0, small_mm3: float = 0) -> tuple[Region, ...]:
    return tuple(Region(name, dilation, small_mm3) for name in names.split())


def _merging_enhancing(dilation: int, small_mm3: float) -> tuple[Region, ...]:
    et, tc, wt, netc = _regions("ET TC WT NETC", dilation, small_mm3)
    return replace(et, partners=(netc,)), tc, wt


def _merging_all_tissues() -> tuple[Region, ...]:
    et, tc, wt, snfh, netc, rc = Region("ET", 3, 10), *_regions("TC WT SNFH", 3, 20), *_regions("NETC RC", 5, 20)
    partners = {et: (netc, rc), tc: (), wt: (), netc: (et, rc), snfh: (et, rc, netc), rc: (et, netc)}
    return tuple(replace(region, partners=others) for region, others in partners.items())


def _of_2023(track: str, dilation: int, small_mm3: float) -> Protocol:
    regions = _regions(_ADULT, dilation, small_mm3)
    return Protocol(f"2023-{track}", CONVENTIONS["2023"], regions, _LESIONWISE, Lesions.DILATED_REFERENCE)


def _of_2024(track: str, labels: str, regions: tuple[Region, ...], penalty: float | None = 374.0) -> Protocol:
    return Protocol(f"2024-{track}", CONVENTIONS[labels], regions, _LESIONWISE, Lesions.DILATED_BOTH, penalty=penalty)


def _of_2025(earlier: Protocol) -> Protocol:
    ranked = ("lesionwise_dice", "lesionwise_nsd_05", "lesionwise_nsd_10")
    return replace(earlier, name=f"2025{earlier.name[4:]}", ranked=ranked, tolerances={"nsd_05": 0.5, "nsd_10": 1.0})


def _of_2026(track: str, labels: str, regions: tuple[Region, ...]) -> Protocol:
    # We do not know what 2026 ranks on. These are the columns in which misses and false positives count.
    plain = Protocol(f"2026-{track}", CONVENTIONS[labels], regions, ("dice", "nsd"), Lesions.ONE_TO_ONE)
    return replace(plain, hd95="pooled", penalty=373.0, tolerances={"nsd": 0.5})


def _all_protocols() -> list[Protocol]:
    men = _of_2023("MEN", 1, 50)
    gli = _of_2024("GLI", "2024-GLI", _merging_all_tissues(), penalty=337.0)
    met = _of_2024("MET", "2023", _merging_enhancing(1, 2))
    ped = _of_2024("PED", "2024-PED", _regions(_PAEDIATRIC, 5, 10))
    ssa = _of_2024("SSA", "2023", _merging_enhancing(3, 50))
    men_rt = _of_2024("MEN-RT", "MEN-RT", _regions("GTV", 1, 50), penalty=None)
    men_rt = replace(men_rt, filter_unit="mm3", charges_false_positives=False)
    treated_met = _of_2024("MET", "2024-GLI", (*met.regions, Region("RC", 1, 2)), penalty=None)
    met_2026 = _of_2026("MET", "2024-GLI", _regions("ET TC WT RC", 0, math.nextafter(27, 0)))  # 27 mm³ is large
    return [
        Protocol("2021", CONVENTIONS["2021"], _regions(_ADULT), ("dice", "hd95"), hd95="pooled", penalty=None),
        *(_of_2023("GLI", 3, 50), men, _of_2023("MET", 1, 2), _of_2023("PED", 3, 50), _of_2023("SSA", 3, 50)),
        *(gli, met, ped, ssa, men_rt),
        *map(_of_2025, (gli, men, treated_met, ped, ssa, men_rt)),
        _of_2026("GLI", "2024-GLI", _regions("ET TC WT NETC SNFH RC")),
        _of_2026("PED", "2024-PED", _regions(_PAEDIATRIC)),
        _of_2026("GoAT", "2023", _regions(_ADULT)),
        replace(met_2026, ranked=("lesionwise_dice", "lesionwise_nsd"), detection_dice=0.2, checked=False),
    ]


PROTOCOLS = {protocol.name: protocol for protocol in _all_protocols()}
_ALIASES = {"2020": "2021", "2022": "2021", "fets": "2021"}


def get_protocol(name: str | Protocol) -> Protocol:
    if isinstance(name, Protocol):
        return name
    known = {key.lower(): key for key in PROTOCOLS} | _ALIASES
    if name.lower() not in known:
        raise CrswinError(f"There is no protocol {name!r}. Choose one of: {', '.join([*PROTOCOLS, *_ALIASES])}.")
    return PROTOCOLS[known[name.lower()]]
