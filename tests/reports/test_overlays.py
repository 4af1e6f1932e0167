import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageColor

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.reports.overlays import PANEL, legend, write_overlay

GRID = Grid((40, 40, 20), (1.0, 1.0, 2.0), (0.0, 0.0, 0.0), tuple(np.eye(3).ravel()))
ENHANCING = ImageColor.getrgb(dict(legend(CONVENTIONS["2021"]))["Enhancing tumour"])


@pytest.fixture
def draw(tmp_path):
    """A cube of 8 mm in the right, front and top of the head."""

    def picture(orientation="LPS", convention="2021", value=4):
        scan, mask = np.random.default_rng(0).random(GRID.shape), np.zeros(GRID.shape, np.uint8)
        mask[14:18, 4:12, 4:12] = value
        scan[14:18, 4:12, 4:12] = 1
        images = [sitk.DICOMOrient(GRID.image(array), orientation) for array in (scan, mask)]
        arrays = map(sitk.GetArrayFromImage, images)
        write_overlay(tmp_path / "overlay.png", *arrays, CONVENTIONS[convention], Grid.of(images[0]))
        return np.array(Image.open(tmp_path / "overlay.png"))[:PANEL]

    return picture


def test_all_views_are_upright_radiological_and_true_to_scale(draw):
    for panel in np.split(draw(), 3, axis=1):
        outline = np.argwhere((panel == ENHANCING).all(axis=2)) * 40 / PANEL
        assert [*outline.min(axis=0), *outline.max(axis=0)] == pytest.approx([4, 4, 12, 12], abs=0.3)


@pytest.mark.parametrize("orientation", ["RAS", "PIR", "SLA"])
def test_the_stored_orientation_does_not_show(draw, orientation):
    assert np.array_equal(draw(orientation), draw())


def test_a_tissue_has_one_colour_in_every_convention(draw):
    assert np.array_equal(draw(convention="2024-PED", value=1), draw())


def test_a_blank_scan_without_a_mask_is_drawn_black(tmp_path):
    blank = np.zeros(GRID.shape, np.uint8)
    write_overlay(tmp_path / "overlay.png", blank, blank, CONVENTIONS["2023"], GRID)
    assert not np.array(Image.open(tmp_path / "overlay.png"))[30:PANEL].any()
