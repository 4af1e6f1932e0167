"""Who chooses the sites' settings: the agent, chance, a saved schedule, or nobody."""

from collections.abc import Sequence

import numpy as np

from crswin_nnunet.federated.agent import Agent, Choice, bounded, log_bounds, running
from crswin_nnunet.federated.records import Action, Round
from crswin_nnunet.federated.rewards import gains
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.federated.state import Checkpoint

_PRICE_MEMORY = 0.7


class Control:
    def __init__(self, settings: Federation, state: Checkpoint) -> None:
        self.settings, self.state = settings, state
        self.agent = Agent(settings.agent, state.members, state.policy)
        # With no validation there is no reward, and exploring would only cost.
        self.reward = settings.reward if any(member.validates for member in state.members.values()) else None
        self._choices: dict[str, Choice] = {}

    def choose(self, sites: Sequence[str], progress: float, random: np.random.Generator) -> dict[str, Action]:
        members = self.state.members
        if self.settings.strategy == "random":  # log-uniform over all that the agent may choose
            drawn = {site: random.uniform(*log_bounds(members[site], self.settings.agent.tunes)) for site in sites}
            return {site: bounded(np.exp(logarithms), members[site]) for site, logarithms in drawn.items()}
        if self.reward:
            self._choices = {site: self.agent.choose(site, progress, random) for site in sites}
            return {site: choice.action for site, choice in self._choices.items()}
        schedule = self.settings.schedule or [{}]
        saved = schedule[min(self.state.spent.rounds, len(schedule) - 1)]
        return {site: bounded(saved.get(site, Action()), members[site]) for site in sites}

    def learn(self, record: Round) -> None:
        if not self.reward:
            return
        sizes = {site: member.cases for site, member in self.state.members.items()}
        rewards = self._less_compute(gains(self.settings, record, self.state.last, sizes), record)
        for site, reward in rewards.items():
            record.sites[site].reward = reward
        alignments = {name: site.alignment for name, site in record.sites.items() if site.alignment is not None}
        self.agent.learn(self._choices, rewards, alignments)

    def _less_compute(self, gained: dict[str, float], record: Round) -> dict[str, float]:
        """Charge work beyond one epoch at what work has lately gained, since it could have gone into more rounds."""
        settings, policy = self.settings, self.state.policy
        if not gained:
            return {}
        work = {name: s.training_seconds if settings.minutes else s.patches for name, s in record.sites.items()}
        spent = record.seconds if settings.minutes else record.patches
        gain = sum(gained.values()) / (len(gained) if self.reward == "shared" else 1)
        policy.price = running(policy.price, gain / (spent or 1), _PRICE_MEMORY)
        extra = {site: work[site] * (1 - 1 / self._choices[site].action.epochs) for site in gained}
        return {
            site: gained[site] - settings.agent.compute_cost * max(0, policy.price) * extra[site] for site in gained
        }
