"""What one run makes of a case: its three steps, and the digests by which its masks are known again."""

from dataclasses import dataclass
from typing import NamedTuple

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.volumes import read_volumes, write_mask
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_file, digest
from crswin_nnunet.inference.bundles import checksum
from crswin_nnunet.inference.preprocessor import Channels
from crswin_nnunet.inference.probabilities import write_probabilities
from crswin_nnunet.inference.receipts import OutputFolder, Receipt, digest_of_places, digest_of_scans
from crswin_nnunet.inference.scans import Scans
from crswin_nnunet.inference.segmenter import Segmentation, Segmenter


class Underway(NamedTuple):
    scans: Scans
    digest: str
    arrays: list[Channels]  # for each model: first its input, then its logits


@dataclass(frozen=True)
class Job:
    segmenter: Segmenter
    folder: OutputFolder
    labels: str | None
    probabilities: bool
    overlays: bool
    masks_only: bool

    def __post_init__(self) -> None:
        """Refuse what would fail for every case, before any earlier mask is given up."""
        if self.labels_of("") is None and self.overlays:
            raise CrswinError("Overlays need a model with BraTS labels. Leave out --overlays.")
        for model in self.segmenter.models:
            _ = model.networks

    def read(self, case: Case) -> Underway:
        sequences = self.segmenter.sequences
        scans_digest = digest_of_scans(case.paths_of(sequences))
        volumes = read_volumes(case, sequences)
        try:
            scans = Scans.of_arrays(dict(zip(sequences, (one.array for one in volumes), strict=True)), volumes[0].grid)
            return Underway(scans, scans_digest, self.segmenter.network_inputs(scans))
        except CrswinError as error:
            raise CrswinError(f"{error} The case is in {volumes[0].path.parent}.") from None

    def compute(self, case: Underway) -> Underway:
        return case._replace(arrays=self.segmenter.logits(case.arrays))

    def write(self, case: Case, done: Underway) -> Receipt:
        result = self.segmenter.finish(done.scans, done.arrays, self.segmenter.convention_for(case.name, self.labels))
        paths, target = case.paths_of(self.segmenter.sequences), self.folder.mask(case.name)
        # The mask gets its name last: whenever it is there, so are its receipt and all that goes with it.
        with atomic_file(target) as partial:
            write_mask(result.mask, paths[0], partial)
            receipt = Receipt(
                models=self.models_digest,
                settings=self.settings_digest(case.name),
                places=digest_of_places(paths),
                scans=done.digest,
                mask=checksum(partial),
                labels=self.labels_of(case.name),
                postprocessed=self.segmenter.postprocessing.changes,
                volumes_ml=result.volumes_ml,
                warnings=result.warnings,
            )
            target.unlink(missing_ok=True)
            if not self.masks_only:
                self.folder.write_receipt(case.name, receipt)
            self._write_extras(case.name, result, done.scans)
        return receipt

    def _write_extras(self, name: str, result: Segmentation, scans: Scans) -> None:
        if self.probabilities:
            write_probabilities(result.probabilities, self.folder.probabilities(name))
        if self.overlays and result.convention:
            from crswin_nnunet.reports.overlays import write_overlay

            shown = scans.whole("flair" if "flair" in scans.arrays else self.segmenter.sequences[0])
            write_overlay(self.folder.overlay(name), shown, result.mask, result.convention, scans.grid)

    @property
    def models_digest(self) -> str:
        return digest(*sorted(model.fingerprint for model in self.segmenter.models))

    def settings_digest(self, name: str) -> str:
        return digest(self.segmenter.quality, self.segmenter.postprocessing.model_dump_json(), self.labels_of(name))

    def labels_of(self, name: str) -> str | None:
        convention = self.segmenter.convention_for(name, self.labels)
        return convention.name if convention else None
