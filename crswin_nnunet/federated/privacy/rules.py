"""Which federations keep their guarantees, and how to say what those are."""

from collections.abc import Iterator

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.privacy.aggregation import FEWEST_SITES
from crswin_nnunet.federated.privacy.allowance import Schedule
from crswin_nnunet.federated.privacy.errors import require
from crswin_nnunet.federated.settings import Federation
from crswin_nnunet.plans.presets import PRESETS
from crswin_nnunet.plans.settings import DenseUNetRecipe, merged

_MEANINGFUL_EPSILON = 20


def protected(settings: Federation, sites: int | None = None) -> Federation:
    """The settings to run with: defaults give way to privacy, and choices that contradict it raise ``CrswinError``."""
    privacy = settings.privacy
    if not (privacy.dp or privacy.secure_aggregation):
        return settings
    if privacy.dp:
        Schedule(privacy, settings.rounds)  # raises without Opacus, and for an epsilon that it cannot reach
    if privacy.secure_aggregation:
        require("tenseal", "Secure aggregation")
    settings = _with_private_defaults(settings)
    if problems := [*_against_dp(settings), *_against_secure_aggregation(settings, sites)]:
        raise CrswinError("These settings would break the privacy that you ask for:\n  " + "\n  ".join(problems))
    return settings


def _with_private_defaults(settings: Federation) -> Federation:
    defaults = {"reward": "shared"} | ({"tunes": ("learning_rate",)} if settings.privacy.dp else {})
    unchosen = {name: value for name, value in defaults.items() if name not in settings.agent.model_fields_set}
    changes: dict[str, object] = {"agent": settings.agent.model_copy(update=unchosen)}
    preset = next((preset for preset in PRESETS if preset.trainer_name == settings.trainer), None)
    if settings.privacy.dp == "patients" and preset and isinstance(preset.recipe, DenseUNetRecipe):
        changes["overrides"] = merged({preset.key: {"architecture": {"norm": "instance"}}}, settings.overrides)
    return settings.model_copy(update=changes)


def _against_dp(settings: Federation) -> Iterator[str]:
    if not settings.privacy.dp:
        return
    if settings.minutes or settings.patches:
        yield "The noise is set for a number of steps that is known in advance. Limit the run with --rounds alone."
    if len(settings.folds) > 1:
        yield "Each fold would spend the patients' epsilon again. Train one fold."
    if settings.reward not in (None, "shared"):
        yield f"The {settings.reward} reward needs scores or gradients that are not noised. Use the shared reward."
    if settings.strategy in ("rl-fedavg", "random") and set(settings.agent.tunes) - {"learning_rate"}:
        yield "The batch size and the local epochs fix the noise, so the agent may tune the learning rate alone."
    if settings.privacy.dp == "updates" and settings.aggregation == "fedbn":
        yield "FedBN keeps norms that are not noised, and the scores would show them. Choose another strategy."


def _against_secure_aggregation(settings: Federation, sites: int | None) -> Iterator[str]:
    if not settings.privacy.secure_aggregation:
        return
    if min(settings.quorum or FEWEST_SITES, sites or FEWEST_SITES) < FEWEST_SITES:
        yield "A sum of one site is that site's update. Secure aggregation needs two sites, and a quorum of two."
    if settings.sample and settings.sample < (sites or settings.sample):
        yield "Sums over changing samples of sites can be solved for single updates. Leave out --sample."
    if settings.reward not in (None, "shared"):
        yield f"The {settings.reward} reward judges each site's update, which is to be hidden. Use the shared reward."


def describe(settings: Federation) -> list[str]:
    """The guarantees of a federation, for the terminal and the report."""
    privacy, lines = settings.privacy, []
    if privacy.dp:
        epsilon = Schedule(privacy, settings.rounds).epsilon
        method = "DP-SGD" if privacy.dp == "patients" else "Clipped and noised updates"
        verdict = " So large an epsilon guarantees nothing in practice." if epsilon > _MEANINGFUL_EPSILON else ""
        lines.append(f"{method}: epsilon {epsilon:.3g} a patient at delta {privacy.delta:g}, at most.{verdict}")
        lines.append("Sizes and Dice are noised. A site too small for a useful Dice sends none, and holds nobody out.")
        if not (settings.plans or settings.fingerprint):
            lines.append(f"The plan is public, for voxels of {privacy.public_spacing:g} mm (--public-spacing).")
    if privacy.secure_aggregation:
        lines.append("Secure aggregation: the server sees only the sum of the sites' updates.")
        if not privacy.dp:
            lines.append(
                "Without differential privacy, epsilon is infinite: the sum and the model may reveal patients."
            )
    return lines
