"""Prediction in memory, against nnU-Net's own predictor."""

from functools import partial
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference import predict_from_raw_data as stock

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.volumes import read_scans
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference import Model, Segmenter, tiles
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.inference.procedures import Procedures

CPU = torch.device("cpu")


def images_of(folder):
    return read_scans(find_cases(folder).cases[0], SEQUENCES)


def stock_mask(model, case, target):
    predictor = stock.nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), None)
    files = [str(path) for path in find_cases(case).cases[0].paths_of(SEQUENCES)]
    image, properties = predictor.plans_manager.image_reader_writer_class().read_images(files)
    predictor.predict_single_npy_array(image, properties, None, str(target))
    return np.asarray(nibabel.load(f"{target}.nii.gz").dataobj).T


@pytest.mark.parametrize(
    "options",
    [
        {"network": "cr-swin2-vt", "patch": (24, 16, 32), "mirror_axes": (0, 1, 2)},
        {"network": "dense-unet", "patch": (24, 16, 32), "spacing": (1.3, 1, 0.8)},
        {
            "network": "dense-unet",
            "patch": (32, 24),
            "spacing": (1, 1, 1.2),
            "reader": "NibabelIOWithReorient",
            "softmax": True,
        },
        {"folds": (0, 1), "transpose": (1, 2, 0), "spacing": (1.2, 0.9, 1)},
        {"patch": (16, 16), "softmax": True, "reader": "SimpleITKIO", "transpose": (2, 0, 1)},
        {"trainer": "nnUNetTrainerBN", "reader": "NibabelIO", "spacing": (3.5, 1, 1), "patch": (4, 16, 16)},
        {"trainer": "nnUNetTrainerNoMirroring", "mirror_axes": None, "convention": "2024-PED"},
    ],
    ids=str,
)
def test_exact_is_nnunets_own_procedure(make_model, make_cases, tmp_path, monkeypatch, options):
    # In float16, nnU-Net's weights vanish in a tile's corners, where a random network finds tumour too.
    monkeypatch.setattr(stock, "torch", SimpleNamespace(**vars(torch) | {"half": torch.float32}))
    monkeypatch.setattr(stock, "compute_gaussian", partial(stock.compute_gaussian, dtype=torch.float32))
    model, (case,) = make_model(**options), make_cases(spacing=(1.1, 1, 0.9))
    for file in case.iterdir():
        nibabel.load(file).as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(file)
    expected, mask = (
        stock_mask(model, case, tmp_path / "stock"),
        Segmenter(model, "exact").segment(images_of(case)).mask,
    )
    assert len(np.unique(expected)) >= 3
    assert np.count_nonzero(mask != expected) <= 0.001 * np.count_nonzero(expected)


@pytest.mark.parametrize("patch", [(16, 24, 32), (24, 32), (8, 8, 8), (8, 12)])
@pytest.mark.parametrize("quality", ["fast", "exact"])
def test_every_pass_lands_where_it_came_from(patch, quality):
    image = torch.randn(2, 19, 22, 27)
    procedure = Procedures(patch, tuple(range(len(patch))), fast_passes=4).choose(quality, image.shape[1:], CPU)
    torch.testing.assert_close(tiles.mean_logits([torch.nn.Identity()] * 2, image, procedure), image)


def test_fast_takes_a_brain_whole_but_tiles_a_large_scan_and_spares_a_stock_network():
    ours = Procedures((128, 128, 128), (0, 1, 2), fast_passes=4)
    brain, head = (ours.choose("fast", shape, CPU) for shape in ((137, 169, 135), (176, 512, 512)))
    assert (brain.tile, len({view.shift for view in brain.views})) == ((144, 176, 144), 4)
    assert (head.tile, {view.shift for view in head.views}) == ((128, 128, 128), {0})
    unmirrored = Procedures((128, 128, 128), (), fast_passes=4).choose("fast", (137, 169, 135), CPU)
    assert not any(view.flipped for view in unmirrored.views)
    stock = Procedures((128, 128, 128), (0, 1, 2), fast_passes=None)
    assert stock.choose("fast", (137, 169, 135), CPU) == stock.choose("full", (137, 169, 135), CPU)


def test_gpu_tiles_of_adult_brains_have_few_shapes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    procedures = Procedures((112, 160, 128), (0, 1, 2), fast_passes=3)
    shapes = np.random.default_rng(0).integers((128, 138, 122), (151, 189, 151), (200, 3))
    gpu_tiles = np.array([procedures.choose("fast", shape, torch.device("cuda")).tile for shape in shapes])
    assert (gpu_tiles >= shapes + 2).all()
    assert len(np.unique(gpu_tiles, axis=0)) <= 6


def test_gpu_batches_have_few_sizes():
    sizes = np.arange(1, 1025)
    rounded = np.array([tiles.round_batch_size(int(size)) for size in sizes])
    assert (rounded[:8] == sizes[:8]).all()
    assert ((sizes <= rounded) & (rounded < 1.25 * sizes)).all()
    assert len(set(rounded[256:512])) == 4


def test_a_batch_that_does_not_fit_is_halved():
    def cramped(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return batch

    image, procedure = torch.randn(1, 9, 9, 9), Procedures((8, 8, 8), (0,), None).choose("exact", (9, 9, 9), CPU)
    torch.testing.assert_close(tiles.mean_logits([cramped], image, procedure), image)


def test_an_ensemble_averages_probabilities_across_label_conventions(make_model, make_cases):
    softmax, regions = Model(make_model(convention="nnunet", softmax=True)), Model(make_model())
    images = images_of(*make_cases())
    _, oedema, core, enhancing = softmax.probabilities(images).array
    expected = (
        np.stack([oedema + core + enhancing, core + enhancing, enhancing]) + regions.probabilities(images).array
    ) / 2
    result = Segmenter([softmax, regions]).segment(images)
    np.testing.assert_allclose(result.probabilities.array, expected, atol=1e-6)
    assert result.convention.name == "2023"
    with pytest.raises(CrswinError, match="same sequences and labels"):
        Segmenter([regions, make_model(convention="2024-GLI")])


def test_without_brats_labels_only_equal_names_make_an_ensemble():
    one, other = (
        Outputs.of({"labels": {"background": 0, first: 1, second: 2}})
        for first, second in (("liver", "spleen"), ("spleen", "liver"))
    )
    assert (one.channels_of(one), one.channels_of(other)) == ([[0], [1], [2]], None)


def test_images_in_memory_may_come_by_name_and_in_any_orientation(make_model, make_cases):
    segmenter, images = Segmenter(make_model()), images_of(*make_cases(spacing=(1, 1.25, 2)))
    expected = segmenter.segment(images)
    named = {"T2f": sitk.DICOMOrient(images[3], "ASL"), "t2": images[2], "T1c": images[1], "t1": images[0]}
    result = segmenter.segment(named, labels="2021")
    np.testing.assert_array_equal(result.mask, np.where(expected.mask == 3, 4, expected.mask))
    assert result.image.GetSpacing() == (2, 1.25, 1)
    assert result.volumes_ml["TC"] == pytest.approx(np.isin(result.mask, (1, 4)).sum() * 2.5 / 1000)


def test_bad_images_in_memory_are_named(make_model, make_cases):
    segmenter, images = Segmenter(make_model()), images_of(*make_cases())
    with_nan, moved = sitk.Cast(images[3], sitk.sitkFloat32), sitk.Image(images[3])
    with_nan[5, 5, 5] = np.nan
    moved.SetOrigin((3, 0, 0))
    for last, cause in (([], "no 3-D"), ([with_nan], "flair image has NaN"), ([moved], "another grid")):
        with pytest.raises(CrswinError, match=cause):
            segmenter.segment(images[:3] + last)
    for image in images:
        image.SetSpacing((1000, 1000, 1000))
    with pytest.raises(CrswinError, match="voxel size"):
        segmenter.segment(images)
