"""What a federation asks for, and what a site insists on."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from crswin_nnunet.errors import CrswinError

# The arguments of FLARE's HEBuilder. A sum needs no multiplication, so one 60-bit prime holds the data: ciphertexts
# are 8 times the size of the weights, where FLARE's defaults give 14. The 109 bits are SEAL's limit for 128-bit
# security at this degree.
CKKS_PARAMETERS: dict[str, Any] = {"poly_modulus_degree": 4096, "coeff_mod_bit_sizes": [60, 49], "scale_bits": 40}
LEDGER_VARIABLE = "CRSWIN_LEDGER"

Delta = Annotated[float, Field(gt=0, le=1e-2)]


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """From the values of command-line options, of which ``None`` were not given."""
        try:
            return cls.model_validate({name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problems = (
                f"--{problem['loc'][0]}".replace("_", "-") + f" {problem['input']}: {problem['msg']}."
                if problem["loc"]
                else str(problem["ctx"]["error"])
                for problem in error.errors()
            )
            raise CrswinError(" ".join(problems)) from None


class PrivacySettings(_Options):
    """The server's request. ``dp`` is DP-SGD on ``patients``, or the paper's noise on whole ``updates``."""

    dp: Literal["patients", "updates"] | None = None
    epsilon: PositiveFloat | None = None
    noise: Annotated[float, Field(ge=1e-6)] | None = None  # in clip norms, instead of an epsilon
    delta: Delta = 1e-5
    clip: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0  # where float32 is exact enough to keep to it
    patients_per_step: PositiveInt = 8
    # What the network is planned for, since no site may describe its scans. The default is a BraTS brain.
    public_spacing: PositiveFloat = 1.0
    public_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    secure_aggregation: bool = False

    @model_validator(mode="before")
    @classmethod
    def _epsilon_alone_means_dp_sgd(cls, values: Any) -> Any:
        implied = isinstance(values, dict) and values.get("epsilon") is not None and values.get("dp") is None
        return values | {"dp": "patients"} if implied else values

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if self.noise is not None and self.dp != "updates":
            raise ValueError("--noise belongs to --dp updates. For DP-SGD give --epsilon, and the noise follows.")
        if self.dp and (self.epsilon is None) == (self.noise is None):
            wanted = "either --epsilon or --noise" if self.dp == "updates" else "--epsilon"
            raise ValueError(f"--dp {self.dp} needs {wanted}.")
        for name in ("delta", "clip", "patients_per_step", "public_spacing", "public_shape"):
            if not self.dp and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"--{name.replace('_', '-')} has no effect without differential privacy. Add --epsilon."
                )
        return self


def default_ledger() -> Path:
    """Outside any run's folder, so that a later federation on the same patients finds it."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return Path(os.environ.get(LEDGER_VARIABLE) or state / "crswin" / "ledger.sqlite")


class SitePolicy(_Options):
    """A site's own terms. No message from a server sets any of them."""

    budget: PositiveFloat | None = None  # a patient's epsilon over all federations; with it, DP is required
    budget_delta: Delta = 1e-5
    ledger: Path = Field(default_factory=default_ledger)
    min_sites: Annotated[int, Field(ge=2)] | None = None  # in any sum; with it, secure aggregation is required
    send_gradients: bool = True  # of validation patches. A deployed site must ask for this.
    key: Path | None = None  # the CKKS secret that the sites share
