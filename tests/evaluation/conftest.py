import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy import ndimage

from crswin_nnunet.cli.app import main

SRI_AFFINE = np.array([[-1.0, 0, 0, 0], [0, -1, 0, 239], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.fixture
def save():
    """Write a (z, y, x) array with nibabel, which shares no code with our reader."""

    def write(path: Path, array, affine=SRI_AFFINE):
        path.parent.mkdir(parents=True, exist_ok=True)
        nibabel.save(nibabel.Nifti1Image(array.T, affine), path)
        return path

    return write


@pytest.fixture
def tumour():
    """Nested cubes of oedema, enhancing tumour and core, under the label values (core, oedema, enhancing)."""

    def draw(values=(1, 2, 4), shift=0):
        core, oedema, enhancing = values
        mask = np.zeros((20, 24, 30), np.uint8)
        mask[3:15, 4:18, 5:19] = oedema
        mask[5:13, 6:14, 7:15] = enhancing
        mask[7:11, 8:12, 9:13] = core
        return np.roll(mask, shift, axis=2)

    return draw


@pytest.fixture
def blobs():
    """Random smooth shapes of several sizes that also touch the sides of the image."""

    def draw(random, shape=(22, 26, 30), share=0.1, smoothness=1.5):
        field = ndimage.gaussian_filter(random.normal(size=shape), smoothness, mode="wrap")
        return field > np.quantile(field, 1 - share)

    return draw


@pytest.fixture
def folders(tmp_path, save, tumour):
    """Three cases of 2021, each predicted one voxel further off. Gives (predictions, references)."""
    for shift in range(3):
        save(tmp_path / "references" / f"BraTS2021_0000{shift}.nii.gz", tumour())
        save(tmp_path / "predictions" / f"BraTS2021_0000{shift}.nii.gz", tumour(shift=shift))
    return tmp_path / "predictions", tmp_path / "references"


@pytest.fixture
def crswin(monkeypatch, capsys):
    """Run the command line in this process. Gives its exit status and all that it printed."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["crswin", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
