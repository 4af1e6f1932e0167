"""The settings of a federation, and the limits that a site sets itself."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from crswin_nnunet.federated.privacy.settings import PrivacySettings
from crswin_nnunet.plans.settings import Settings

KEY = "federation"
Aggregation = Literal["fedavg", "fedprox", "fednova", "fedbn", "fedadam"]
Strategy = Literal["rl-fedavg", Aggregation, "random", "replay"]
Reward = Literal["own", "shared", "contribution"]
Knob = Literal["learning_rate", "batch_size", "epochs"]
KNOBS: tuple[Knob, ...] = ("learning_rate", "batch_size", "epochs")
Fold = Annotated[str, Field(pattern="^([0-4]|all)$")]
Share = Annotated[float, Field(ge=0, le=1)]
_Triple = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("the lower bound comes first")
    return bounds


_Range = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]


class Limits(Settings):
    """What a site lets the server choose, as multiples of the plan's values. It refuses anything else."""

    learning_rate: _Range = (0.02, 20)
    batch_size: _Range = (0.5, 2)
    epochs: _Range = (0.5, 2)

    def batch_sizes(self, planned: int) -> tuple[int, int]:
        """The smallest and the largest batch."""
        low, high = (max(1, round(planned * bound)) for bound in self.batch_size)
        return low, high


class Intensities(Settings):
    mean: float
    std: NonNegativeFloat
    percentile_00_5: float
    median: float
    percentile_99_5: float


class Fingerprint(Settings):
    """Rounded statistics of a whole site, where nnU-Net's fingerprint has a spacing and a shape for each patient."""

    spacing: _Triple  # the median
    fine_spacing: _Triple  # the 10th percentile, which nnU-Net takes along a thick axis
    shape: _Triple  # the median, after cropping
    relative_size: Share  # of the cropped volume
    intensities: list[Intensities]  # of the labelled voxels, by channel


class AgentSettings(Settings):
    reward: Reward = "contribution"
    tunes: tuple[Knob, ...] = KNOBS
    aggregation: Aggregation = "fedavg"
    exploration: PositiveFloat = 0.7  # the first standard deviation of a multiplier's logarithm
    step_size: PositiveFloat = 1  # in those deviations
    compute_cost: NonNegativeFloat = 0.25  # a share of what work has lately gained


class Federation(Settings):
    """One federation. The first limit reached, in rounds, minutes or patches, ends each fold."""

    # The network, in nnU-Net's terms
    trainer: str
    planner: str
    plans_name: str
    configuration: Literal["2d", "3d_fullres"]
    overrides: dict[str, Any] = Field(default_factory=dict)  # as for ``crswin run --set``
    memory_gb: PositiveFloat = 8
    # With either of these, no site is asked for its fingerprint.
    plans: dict[str, Any] | None = None
    fingerprint: Fingerprint | None = None

    folds: Annotated[tuple[Fold, ...], Field(min_length=1)] = ("0",)
    rounds: PositiveInt = 1000
    minutes: PositiveFloat | None = None
    patches: PositiveInt | None = None  # of training and of the agent's rewards, at all sites together
    seed: NonNegativeInt | None = None

    strategy: Strategy = "rl-fedavg"
    weighting: Literal["cases", "uniform"] = "cases"
    local_steps: Literal["cases", "uniform"] = "cases"  # how an epoch's steps are shared among the sites
    proximal: PositiveFloat = 0.01  # FedProx's mu
    server_learning_rate: PositiveFloat = 0.01  # FedAdam's eta
    agent: AgentSettings = AgentSettings()
    schedule: list[dict[str, _Triple]] | None = None  # for ``replay``: each round's multipliers by site

    sample: PositiveInt | None = None  # sites a round
    quorum: PositiveInt | None = None  # by default, more than half of a round's sites
    timeout_minutes: PositiveFloat = 60
    evaluate_every: PositiveInt = 1  # rounds. An agent needs every one.
    deliver: bool = False  # whether each site gets the finished model, as it always does under FedBN
    privacy: PrivacySettings = PrivacySettings()

    @property
    def aggregation(self) -> Aggregation:
        if self.strategy in ("rl-fedavg", "random", "replay"):
            return self.agent.aggregation
        return self.strategy

    @property
    def reward(self) -> Reward | None:
        return self.agent.reward if self.strategy == "rl-fedavg" else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.strategy == "replay") != bool(self.schedule):
            raise ValueError("the strategy replay and a saved schedule (--replay) go together")
        return self

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls.parse(values, KEY)
