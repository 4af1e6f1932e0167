"""The choices of network, preset and configuration that a run has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference import Model
from crswin_nnunet.plans.configure import check_early
from crswin_nnunet.plans.presets import CONFIGURATIONS, NNUNET_FAST, PRESETS, RECIPE_PRESETS


@dataclass(frozen=True)
class Method:
    """What ``--network`` and ``--preset`` stand for in nnU-Net's terms."""

    network: str
    preset: str
    trainer: str
    planner: str
    plans: str
    dimensions: int = 3

    @property
    def configuration(self) -> str:
        return CONFIGURATIONS[self.dimensions]

    def check(self, settings: Mapping[str, Any]) -> None:
        check_early(settings, self.dimensions)
        for preset in RECIPE_PRESETS:
            if preset.key in settings and preset.option != self.network:
                raise CrswinError(f"The {preset.key} settings would have no effect on {self}. Check --network.")

    def __str__(self) -> str:
        return f"{self.network} ({self.preset}, {self.configuration})"


_BASELINE = Method("nnunet", "default", "nnUNetTrainerBaseline", "ExperimentPlanner", "nnUNetPlans")
_FAST = replace(_BASELINE, network=NNUNET_FAST.option, trainer=NNUNET_FAST.trainer_name)
METHODS = (
    *(Method(p.option, p.name, p.trainer_name, p.planner_name, p.plans_name, n) for p in PRESETS for n in p.dimensions),
    *(replace(method, dimensions=n) for method in (_BASELINE, _FAST) for n in CONFIGURATIONS),
)


def choose_method(network: str | None, preset: str | None, configuration: str | None, init: Model | None) -> Method:
    implied = _method_of(init) if init else METHODS[0]
    wanted = (network or implied.network, preset or implied.preset, configuration or implied.configuration)
    method = next((m for m in METHODS if (m.network, m.preset, m.configuration) == wanted), None)
    if method is None:
        raise CrswinError(f"There is no {'{} ({}, {})'.format(*wanted)}. Choose from: {', '.join(map(str, METHODS))}.")
    if init and method != implied:
        raise CrswinError(f"{init.folder} is {implied}. Leave out --network, --preset and --configuration.")
    return method


def _method_of(model: Model) -> Method:
    method = next((method for method in METHODS if method.trainer == model.trainer), _BASELINE)
    return replace(method, dimensions=len(model.configuration["patch_size"]))
