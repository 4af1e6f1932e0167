"""The ``"crswin"`` object of a plans configuration, as validated data."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from crswin_nnunet.devices import Precision
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.networks import CRSwin2VTSettings, DenseUNetSettings

KEY = "crswin"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], *path: str) -> Self:
        """Validate ``values``, which stand at ``path`` inside the ``"crswin"`` object."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "".join(f"\n  {_describe(problem, path)}" for problem in error.errors())
            raise CrswinError(
                f'The "{KEY}" settings are not valid:{problems}\n'
                "Mend them in the plans file or with --set. docs/training.md lists all settings."
            ) from None


def _describe(problem: Mapping[str, Any], path: tuple[str, ...]) -> str:
    name = ".".join(map(str, (*path, *problem["loc"])))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{name}: no such setting"
    received = "" if isinstance(problem["input"], Mapping) else f" (got {problem['input']!r})"
    return f"{name}: {problem['msg']}{received}"


class RunSettings(Settings):
    """What all our trainers share. The first limit reached, in steps or in minutes, ends the run."""

    version: Literal[1] = 1
    epochs: PositiveInt = 1000
    iterations_per_epoch: PositiveInt = 250
    validation_iterations: PositiveInt = 50
    minutes: PositiveFloat | None = None
    checkpoint_minutes: PositiveFloat = 5
    seed: Annotated[int, Field(ge=0)] | None = None


class PlateauSettings(Settings):
    """Multiply the rate by ``factor`` after ``patience`` epochs with no lower validation loss, down to a ``floor``."""

    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: Annotated[int, Field(ge=0)] = 10
    floor: Annotated[float, Field(ge=0, le=1)] = 0.01  # a share of the learning rate


class OptimizerSettings(Settings):
    """AdamW, which is Adam at a weight decay of 0. ``warmup`` is a share of the run."""

    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    warmup: Annotated[float, Field(ge=0, lt=1)]
    gradient_clip: PositiveFloat | None
    plateau: PlateauSettings | None = None  # replaces the polynomial decay
    orthogonalize: bool = False  # Muon for the hidden matrices


class VATSettings(Settings):
    """``radius`` is each voxel's move in standard deviations of its patch. ``every`` is an interval in steps."""

    weight: NonNegativeFloat
    radius: PositiveFloat
    target: Literal["labels", "prediction"]
    every: PositiveInt


class Recipe(Settings):
    """A network's own sub-object: what it is and how it is trained."""

    architecture: Any
    optimizer: OptimizerSettings
    dice_weight: NonNegativeFloat = 1  # beside the cross-entropy's 1
    precision: Precision = "auto"


class CRSwin2VTRecipe(Recipe):
    architecture: CRSwin2VTSettings
    vat: VATSettings
    pretrained: str | None  # Swin-T weights: a file, or a repository on huggingface.co


class DenseUNetRecipe(Recipe):
    architecture: DenseUNetSettings


class UNetSettings(Settings):
    """Changes to the plans' U-Net. A shorter ``features_per_stage`` than the plans' drops the deepest stages."""

    features_per_stage: Annotated[list[PositiveInt], Field(min_length=3)] | None = None


class UNetRecipe(Recipe):
    architecture: UNetSettings


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """``base`` with ``changes`` laid over it, at every depth."""
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if nested else value
    return result


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each value of ``ours`` that ``theirs`` does not have."""
    found = []
    for key, value in ours.items():
        other = theirs.get(key)
        if isinstance(value, Mapping) and isinstance(other, Mapping):
            found += differences(value, other, f"{prefix}{key}.")
        elif value != other:
            found.append(f"{prefix}{key} is {value}, not {other}")
    return found
