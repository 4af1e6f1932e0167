"""Spreads a federation's epsilon over its releases."""

import math
from collections.abc import Sequence

from crswin_nnunet.federated.messages import Refusal
from crswin_nnunet.federated.privacy.accounting import Charge, epsilon_of, noise_for, within
from crswin_nnunet.federated.privacy.errors import BudgetSpent
from crswin_nnunet.federated.privacy.ledger import Account
from crswin_nnunet.federated.privacy.settings import PrivacySettings

# Whatever changes at a site, its clipped update stays inside the ball of the clip norm, so it moves by at most two.
UPDATE_SENSITIVITY = 2
_COUNT_SHARE = 0.05  # of the budget, in Rényi divergence, pays for the number of patients
_MOST_EXTRA_NOISE = 2  # times the planned noise; a round that needs more would undo the earlier ones


class Schedule:
    """The releases that a federation plans. All of it is public, so the server can work it out too."""

    def __init__(self, privacy: PrivacySettings, rounds: int) -> None:
        self.privacy, self.rounds, self.delta = privacy, rounds, privacy.delta
        # ``whole`` is one release that costs as much as the federation.
        if privacy.epsilon:
            self.whole = Charge(noise_for(privacy.epsilon, self.delta))
        else:
            assert privacy.noise
            self.whole = Charge(privacy.noise / UPDATE_SENSITIVITY * math.sqrt((1 - _COUNT_SHARE) / rounds))
        self.epsilon = privacy.epsilon or epsilon_of([self.whole], self.delta)
        self.count = Charge(self.whole.noise / math.sqrt(_COUNT_SHARE))
        # An update under ``--dp updates``, or a score, for which the held-out patients pay.
        self.each_round = Charge(self.whole.noise * math.sqrt(rounds / (1 - _COUNT_SHARE)))
        if not math.isfinite(self.whole.noise):
            raise Refusal(f"The accountant cannot show an epsilon as low as {self.epsilon:g}. Choose 0.2 or more.")

    def steps(self, rate: float, steps: int) -> Charge:
        """A round of DP-SGD."""
        return Charge(noise_for(self.epsilon, self.delta, rate, steps * self.rounds, [self.count]), rate, steps)


class Allowance:
    """Keeps an account within the federation's epsilon. A repeated round is paid for by more noise in the rest."""

    def __init__(self, account: Account, schedule: Schedule, beside: Sequence[Charge]) -> None:
        """``beside`` is what the same patients have paid in this federation through another account."""
        self.account, self._target, self._beside = account, (schedule.epsilon, schedule.delta), beside
        self._noise = 0.0

    def spend(self, planned: Charge, left: int) -> float:
        """Charge the first of ``left`` releases like ``planned``, and return the noise that it must have."""
        (epsilon, delta), released = self._target, [*self._beside, *self.account.released()]
        rest = Charge(max(planned.noise, self._noise), planned.rate, planned.times * max(left, 1))
        if not within(epsilon_of([*released, rest], delta), epsilon):
            rest = rest._replace(noise=noise_for(epsilon, delta, rest.rate, rest.times, released))
        if rest.noise > _MOST_EXTRA_NOISE * planned.noise:
            raise BudgetSpent(f"it has spent this federation's epsilon of {epsilon:.3g}, counting repeated rounds")
        self.account.afford([rest])
        self.account.charge(planned._replace(noise=rest.noise))
        self._noise = rest.noise
        return rest.noise

    def epsilon(self, *coming: Charge) -> float:
        return epsilon_of([*self._beside, *self.account.released(), *coming], self._target[1])
