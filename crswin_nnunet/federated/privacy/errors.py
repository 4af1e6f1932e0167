"""The refusals that privacy adds."""

from importlib.util import find_spec

from crswin_nnunet.federated.messages import Refusal


class BudgetSpent(Refusal):
    spent = True


def require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise Refusal(f'{purpose} needs the package {package}. Run: pip install "crswin-nnunet[privacy]"')
