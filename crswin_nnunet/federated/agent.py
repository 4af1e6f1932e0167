"""RL-FedAvg's agent: a Gaussian policy over each site's log multipliers, learnt by REINFORCE from every round.

A federation gives tens to a few thousand samples, so the policy's mean is linear in a few features. Its weights are
shared by all sites, and each site has an offset that is shrunk towards zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from crswin_nnunet.federated.pacing import Member
from crswin_nnunet.federated.records import Action
from crswin_nnunet.federated.settings import KNOBS, AgentSettings

Vector = NDArray[np.float64]
_FEATURES = 5
_FEATURE_SCALE = 0.3  # of all but the constant, so that they refine the policy and do not lead it
_FINAL_EXPLORATION = 0.4  # a share of the first. The steps shrink with it.
_BASELINE_MEMORY, _SPREAD_MEMORY, _SLOPE_MEMORY = 0.5, 0.7, 0.7  # of the running means
_OFFSET_STEP = 0.25  # a share of the shared weights' step
_SHRINKAGE = 0.02  # of a site's offset, in proportion to each step
_FULL_STEPS = 10  # a site's first. Later ones shrink by the root of their number, so that long runs settle.
_MAX_ADVANTAGE = 2


class SiteMemory(BaseModel):
    offset: list[float] = [0.0] * len(KNOBS)
    slope: list[float] = [0.0] * len(KNOBS)  # of the advantage over the noise, lately
    rewards: int = 0
    baseline: float | None = None
    spread: float | None = None  # of the rewards about the baseline
    standing: float = 0  # the last reward against that spread, from -1 to 1
    alignment: float = 0


class Policy(BaseModel):
    """All that the agent has learnt."""

    weights: list[list[float]] = [[0.0] * _FEATURES for _ in KNOBS]
    price: float | None = None  # the gain that a patch or a second has lately bought
    sites: dict[str, SiteMemory] = Field(default_factory=dict)


class Choice(NamedTuple):
    action: Action
    features: Vector
    noise: Vector  # in standard deviations
    deviation: float


def log_bounds(member: Member, tunes: Sequence[str]) -> tuple[Vector, Vector]:
    """A setting that is not tuned stays at the allowed value nearest to 1."""
    low, high = np.log([getattr(member.limits, knob) for knob in KNOBS]).T
    tuned, fixed = np.isin(KNOBS, tunes), np.clip(0, low, high)
    return np.where(tuned, low, fixed), np.where(tuned, high, fixed)


def bounded(multipliers: Sequence[float] | Vector, member: Member) -> Action:
    limits = (getattr(member.limits, knob) for knob in KNOBS)
    return Action(*(float(np.clip(value, *bounds)) for value, bounds in zip(multipliers, limits, strict=True)))


@dataclass(frozen=True)
class Agent:
    settings: AgentSettings
    members: Mapping[str, Member]
    policy: Policy

    def choose(self, site: str, progress: float, random: np.random.Generator) -> Choice:
        features, noise = self._features(site, progress), random.standard_normal(len(KNOBS))
        low, high = log_bounds(self.members[site], self.settings.tunes)
        deviation = self.settings.exploration * _FINAL_EXPLORATION**progress
        action = np.exp(np.clip(self._mean(site, features) + deviation * noise, low, high))
        return Choice(bounded(action, self.members[site]), features, noise * (high > low), deviation)

    def learn(
        self, choices: Mapping[str, Choice], rewards: Mapping[str, float], alignments: Mapping[str, float]
    ) -> None:
        weights, cases = np.array(self.policy.weights), sum(self.members[site].cases for site in rewards)
        for site, reward in rewards.items():
            choice, memory = choices[site], self._memory(site)
            memory.rewards += 1
            rate = self.settings.step_size * choice.deviation * min(1, _FULL_STEPS / memory.rewards) ** 0.5
            step = self._allowed(site, choice.features, rate * _gradient(memory, reward, choice.noise))
            weights += np.outer(step, choice.features) * self.members[site].cases / cases
            memory.offset = ((1 - _SHRINKAGE * rate) * np.array(memory.offset) + _OFFSET_STEP * step).tolist()
        self.policy.weights = weights.tolist()
        for site, alignment in alignments.items():
            self._memory(site).alignment = alignment

    def _allowed(self, site: str, features: Vector, step: Vector) -> Vector:
        """A mean beyond a limit would never be explored, and so never come back."""
        mean = np.array(self.policy.weights) @ features + self._memory(site).offset
        return np.clip(mean + step, *log_bounds(self.members[site], self.settings.tunes)) - mean

    def _memory(self, site: str) -> SiteMemory:
        return self.policy.sites.setdefault(site, SiteMemory())

    def _features(self, site: str, progress: float) -> Vector:
        sizes, memory = np.log([member.cases for member in self.members.values()]), self._memory(site)
        size = np.tanh(np.log(self.members[site].cases) - sizes.mean())
        return np.array([1, *(_FEATURE_SCALE * np.array([progress, size, memory.standing, memory.alignment]))])

    def _mean(self, site: str, features: Vector) -> Vector:
        mean = np.array(self.policy.weights) @ features + self._memory(site).offset
        return np.clip(mean, *log_bounds(self.members[site], self.settings.tunes))


def _gradient(memory: SiteMemory, reward: float, noise: Vector) -> Vector:
    """REINFORCE's advantage times noise. What the recent slope predicts is taken out and its mean put back.

    That leaves the expectation as it is, and keeps one setting's effect out of the other two's gradients.
    """
    if memory.baseline is None:
        memory.baseline = reward
        return np.zeros(len(KNOBS))
    surprise, slope = reward - memory.baseline, np.array(memory.slope)
    memory.baseline = running(memory.baseline, reward, _BASELINE_MEMORY)
    memory.spread = running(memory.spread, abs(surprise), _SPREAD_MEMORY)
    memory.standing = float(np.tanh(reward / (memory.spread or 1)))
    advantage = np.clip(surprise / (memory.spread or 1), -_MAX_ADVANTAGE, _MAX_ADVANTAGE)
    correction = (advantage - slope @ noise) * noise
    memory.slope = (slope + (1 - _SLOPE_MEMORY) * correction / max(1, noise @ noise / len(KNOBS))).tolist()
    return slope + correction


def running(mean: float | None, value: float, memory: float) -> float:
    return value if mean is None else memory * mean + (1 - memory) * value
