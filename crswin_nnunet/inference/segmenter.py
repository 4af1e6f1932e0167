"""From scans to a mask, with one model or an ensemble."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from crswin_nnunet.brats.editions import Convention, conventions_for_name, convert_labels, get_convention
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference.model import Model
from crswin_nnunet.inference.plausibility import peculiarities
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.preprocessor import Channels
from crswin_nnunet.inference.probabilities import Probabilities
from crswin_nnunet.inference.procedures import check_quality
from crswin_nnunet.inference.scans import Images, Scans

Models = Model | Path | str | Sequence[Model | Path | str]
_NOTABLE_ML = 0.5  # a ball 1 cm across


@dataclass(frozen=True, eq=False)
class Segmentation:
    mask: NDArray[np.uint8]  # z, y, x, on the grid of the scans
    convention: Convention | None  # of the mask; None for a model that is not of BraTS
    volumes_ml: dict[str, float]
    probabilities: Probabilities
    warnings: list[str]

    @property
    def image(self) -> sitk.Image:
        return self.probabilities.grid.image(self.mask)


class Segmenter:
    """Several models have an equal say, and their probabilities are averaged, as ``nnUNetv2_ensemble`` does.

    ``postprocess`` says whether to apply what ``crswin tune`` stored. By default all qualities but ``exact`` do.
    """

    def __init__(self, models: Models, quality: str = "fast", postprocess: bool | None = None) -> None:
        check_quality(quality)
        listed = [models] if isinstance(models, Model | Path | str) else models
        self.models = [model if isinstance(model, Model) else Model(model) for model in listed]
        if not self.models:
            raise CrswinError("There is no model to predict with. Name at least one.")
        self.quality, self.sequences = quality, self.models[0].sequences
        # Regions can be summed from a softmax, but not the other way round.
        self.outputs = next((model.outputs for model in self.models if model.outputs.painted), self.models[0].outputs)
        self._channels = [self._channels_in(model) for model in self.models]
        self.warnings: list[str] = []
        wanted = quality != "exact" if postprocess is None else postprocess
        self.postprocessing = self._stored_postprocessing() if wanted else Postprocessing()

    def segment(self, images: Images, labels: str | None = None) -> Segmentation:
        """The mask on the grid of the first image, in the convention ``labels`` or else in the model's."""
        convention, scans = self.convention_for("", labels), Scans.of_images(images, self.sequences)
        result = self.finish(scans, self.logits(self.network_inputs(scans)), convention)
        return replace(result, warnings=self.warnings + result.warnings)

    def convention_for(self, case_name: str, labels: str | None = None) -> Convention | None:
        """``labels``, or that of the edition that the name shows if it has all the model's tissues, or the model's."""
        own = self.outputs.convention
        if labels:
            asked = get_convention(labels)
            if not (own and asked.tissues.keys() >= own.tissues.keys() - {"CC"}):
                raise CrswinError(
                    f"The {asked.name} convention has no labels for {self.outputs.names}. Choose another."
                )
            return asked
        if own is None:
            return None
        fitting = [one for one in conventions_for_name(case_name) if one.tissues.keys() >= own.tissues.keys()]
        # Some names fit several years. That settles the labels only if those years agree on the model's tissues.
        readings = {tuple(one.tissues[tissue] for tissue in own.tissues) for one in fitting}
        return fitting[0] if len(readings) == 1 and own not in fitting else own

    # The three steps of ``segment``. Only ``logits`` uses PyTorch, so the others can run beside it in threads.

    def network_inputs(self, scans: Scans) -> list[Channels]:
        return [model.preprocessor.network_input(scans) for model in self.models]

    def logits(self, inputs: Sequence[Channels]) -> list[Channels]:
        return [model.logits(image, self.quality) for model, image in zip(self.models, inputs, strict=True)]

    def finish(self, scans: Scans, logits: Sequence[Channels], convention: Convention | None) -> Segmentation:
        probabilities = self._averaged(scans, logits)
        mask, own = probabilities.labels(self.postprocessing), self.outputs.convention
        volumes = self._volumes_ml(mask, scans)
        if own and convention and convention != own:
            mask[scans.box] = convert_labels(mask[scans.box], own, convention)
        doubts = [doubt for model in self.models if own for doubt in peculiarities(scans, model.training_data)]
        doubts += self._filtered_out(probabilities, volumes, scans)
        return Segmentation(mask, convention, volumes, probabilities, list(dict.fromkeys(doubts)))

    def _volumes_ml(self, mask: NDArray[np.uint8], scans: Scans) -> dict[str, float]:
        voxel_ml, counts = math.prod(scans.grid.spacing) / 1000, np.bincount(mask[mask != 0], minlength=256)
        return {name: float(counts[list(values)].sum() * voxel_ml) for name, values in self.regions.items()}

    def _filtered_out(self, probabilities: Probabilities, kept: dict[str, float], scans: Scans) -> list[str]:
        """A filter that was tuned for a score may drop a true finding, so more than specks must not go unsaid."""
        if not (self.postprocessing.filters and self.outputs.convention):
            return []
        found = self._volumes_ml(self.postprocessing.painted(probabilities.cropped, self.outputs), scans)
        lost = {name: found[name] - kept[name] for name in self.outputs.convention.region_names}
        return [
            f"Post-processing took {ml:.2g} mL from {name}, and left {kept[name]:.3g}. --no-postprocess keeps it."
            for name, ml in lost.items()
            if ml >= _NOTABLE_ML or (ml and not kept[name])
        ]

    @property
    def regions(self) -> dict[str, tuple[int, ...]]:
        """What volumes are given for, in the model's labels: BraTS's regions and tissues, or else each channel."""
        if own := self.outputs.convention:
            return {name: own.values_of(name) for name in (*own.region_names, *sorted(own.tissues))}
        return {
            name: values for name, values in zip(self.outputs.names, self.outputs.values, strict=True) if any(values)
        }

    def _averaged(self, scans: Scans, logits: Sequence[Channels]) -> Probabilities:
        if len(self.models) == 1:
            return self.models[0].probabilities_of(logits[0], scans)
        total = np.zeros((len(self.outputs.values), *scans.inside.shape), np.float32)
        for model, own_logits, channels in zip(self.models, logits, self._channels, strict=True):
            own = model.probabilities_of(own_logits, scans).cropped
            for channel, parts in zip(total, channels, strict=True):
                channel += own[parts].sum(axis=0)
        total /= len(self.models)
        return Probabilities(total, scans.box, scans.grid, self.outputs)

    def _channels_in(self, model: Model) -> list[list[int]]:
        channels = model.outputs.channels_of(self.outputs)
        if channels is None or set(model.sequences) != set(self.sequences):
            raise CrswinError(
                f"{model.folder} maps {model.sequences} to {model.outputs.names}, but another model maps "
                f"{self.sequences} to {self.outputs.names}. An ensemble needs models of the same sequences and labels."
            )
        return channels

    def _stored_postprocessing(self) -> Postprocessing:
        stored = [(model.folder, *model.postprocessing) for model in self.models]
        self.warnings += [warning for _, _, warning in stored if warning]
        tuned = [(folder, settings) for folder, settings, _ in stored if settings != Postprocessing()]
        if any(settings != tuned[0][1] for _, settings in tuned):
            self.warnings.append(f"The models differ in their post-processing. That of {tuned[0][0]} is used.")
        return tuned[0][1] if tuned else Postprocessing()
