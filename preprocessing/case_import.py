"""Checks one case and stores it in an nnU-Net raw dataset."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.editions import CONVENTIONS, Convention, convert_labels, label_values, settle_convention
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.nifti import read_header
from crswin_nnunet.brats.volumes import check_scan, read_labels, read_scan, read_scans, write_image


@dataclass(frozen=True, slots=True)
class ImportedCase:
    case: Case
    convention: Convention | None
    """How its label file was read. None if it has none, or one that is all background."""
    values: tuple[int, ...] = ()


def stored_convention(convention: Convention) -> Convention:
    """Three-label data is stored as in 2023, and all other data as it is."""
    standard = CONVENTIONS["2023"]
    return standard if convention.tissues.keys() == standard.tissues.keys() else convention


@dataclass(frozen=True)
class CaseImporter:
    folder: Path
    sequences: tuple[str, ...]
    labels: Convention | None
    copy: bool

    def __call__(self, case: Case) -> ImportedCase:
        first_scan = case.paths_of(self.sequences)[0]
        grid = read_header(first_scan).grid
        imported = self._store_label(case, case.label, grid, first_scan) if case.label else ImportedCase(case, None)
        self._store_scans(case, grid, first_scan)
        return imported

    def _store_label(self, case: Case, path: Path, grid: Grid, first_scan: Path) -> ImportedCase:
        mask = read_labels(path).on_grid(grid, first_scan)
        values = label_values(mask)
        convention = settle_convention(values, [self.labels] if self.labels else case.conventions, path)
        stored = convert_labels(mask, convention, stored_convention(convention))
        write_image(grid.image(stored), self._target("labelsTr", case.name))
        return ImportedCase(case, convention if values else None, values)

    def _store_scans(self, case: Case, grid: Grid, first_scan: Path) -> None:
        subfolder = "imagesTr" if case.label else "imagesTs"
        targets = [self._target(subfolder, f"{case.name}_{channel:04d}") for channel in range(len(self.sequences))]
        if case.stacked:
            for image, target in zip(read_scans(case, self.sequences), targets, strict=True):
                write_image(image, target)
        else:
            for path, target in zip(case.paths_of(self.sequences), targets, strict=True):
                self._store_scan(path, target, grid, first_scan)

    def _store_scan(self, path: Path, target: Path, grid: Grid, first_scan: Path) -> None:
        header = read_header(path)
        # nnU-Net forgives less rounding between channels than we do, so only an identical grid goes in unchanged.
        if not header.compressed or header.grid != grid:
            write_image(grid.image(read_scan(path).on_grid(grid, first_scan)), target)
            return
        check_scan(path)
        if self.copy:
            shutil.copyfile(path, target)
        else:
            target.symlink_to(path)

    def _target(self, subfolder: str, stem: str) -> Path:
        (self.folder / subfolder).mkdir(exist_ok=True)
        return self.folder / subfolder / f"{stem}.nii.gz"
