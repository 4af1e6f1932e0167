"""From files to a folder of masks."""

import csv
import shutil
import subprocess
import sys
import threading

import nibabel
import numpy as np
import pytest

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.records import read_label_record
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import evaluate
from crswin_nnunet.inference import Model, predict, read_probabilities
from crswin_nnunet.inference.pipeline import overlapped
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import write_postprocessing


@pytest.fixture
def model(make_model):
    return Model(make_model())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def voxels(file):
    return np.asarray(nibabel.load(file).dataobj)


def scan(case, sequence):
    return case / f"{case.name}_{sequence}.nii.gz"


def rewrite(file, change):
    image = nibabel.load(file)
    nibabel.Nifti1Image(change(np.asarray(image.dataobj)), image.affine).to_filename(file)


def masks_in(folder):
    return sorted(file.name.removesuffix(".nii.gz") for file in folder.glob("*.nii.gz"))


def test_masks_take_the_labels_of_each_cases_edition(make_model, make_cases, out):
    (old,) = make_cases(name="BraTS2021_{:05d}")
    (new,) = make_cases(name="BraTS-GLI-{:05d}-000", labels="2023")
    model = Model(make_model(convention="nnunet"))
    masks = predict(old.parent, model, out).masks
    assert set(np.unique(voxels(masks[new.name]))) == {0, 1, 2, 3}
    scores = evaluate(out, old.parent, protocol=None).values("dice")
    np.testing.assert_array_equal(scores[0], scores[1])
    (plain,) = make_cases()
    in_own_labels = voxels(predict(plain, model, out).masks[plain.name])
    np.testing.assert_array_equal(voxels(masks[old.name]), np.choose(in_own_labels, [0, 2, 1, 4]))
    recorded = {case: labels.name for case, labels in read_label_record(out).items()}
    assert recorded == {old.name: "2021", new.name: "2023", plain.name: "nnunet"}


def test_another_orientation_gives_the_same_mask_under_its_own_header(model, make_cases, tmp_path):
    (case,) = make_cases()
    plain = nibabel.load(predict(case, model, tmp_path / "plain").masks[case.name])
    for file in case.iterdir():
        image = nibabel.load(file).as_reoriented([[2, -1], [0, 1], [1, -1]])
        image.set_qform(image.affine, "aligned")
        image.set_sform(None, "unknown")
        image.to_filename(file)
    turned = nibabel.load(predict(case, model, tmp_path / "turned").masks[case.name])
    for key in ("dim", "pixdim", "qform_code", "sform_code", "quatern_b", "qoffset_x", "srow_x", "xyzt_units"):
        np.testing.assert_array_equal(turned.header[key], nibabel.load(scan(case, "t1")).header[key])
    assert turned.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(*(nibabel.as_closest_canonical(mask).get_fdata() for mask in (plain, turned)))


def test_the_command_takes_four_files_as_it_takes_an_imagests(model, make_cases, tmp_path, out):
    (case,) = make_cases()
    (tmp_path / "imagesTs").mkdir()
    for channel, sequence in enumerate(SEQUENCES):
        shutil.copy(scan(case, sequence), tmp_path / "imagesTs" / f"patient_{channel:04d}.nii.gz")
    expected = predict(tmp_path / "imagesTs", model, tmp_path / "expected").masks["patient"]
    script = """import atexit, sys
atexit.register(lambda: print("loaded:", [name for name in sys.modules if name.endswith(("torch._dynamo", "Trainer"))]))
from crswin_nnunet.cli.app import main; main()"""
    files = [part for sequence in SEQUENCES for part in (f"--{sequence}", scan(case, sequence))]
    command = [sys.executable, "-c", script, "predict", *files, "-m", model.folder, "-o", out, "--device", "cpu"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, env={"OMP_NUM_THREADS": "1"}).stdout
    assert np.mean(voxels(out / f"{case.name}.nii.gz") == voxels(expected)) > 0.999
    assert " mL" in printed
    assert "loaded: []" in printed  # they would double the time that a case takes


def test_volumes_probabilities_and_overlays_describe_the_mask(model, make_cases, out):
    (case,) = make_cases(name="=BraTS{}", spacing=(2, 1, 1))
    assert predict(case, model, out).kept == []
    assert predict(case, model, out, probabilities=True, overlays=True).kept == []
    mask = voxels(out / f"{case.name}.nii.gz").T
    (row,) = csv.DictReader((out / "volumes.csv").read_text().splitlines())
    assert (row["case"], float(row["ET_ml"])) == ("'=BraTS0", pytest.approx((mask == 3).sum() * 0.002))
    probabilities = read_probabilities(out / "probabilities" / f"{case.name}.npz")
    np.testing.assert_array_equal(probabilities.labels(), mask)
    np.testing.assert_array_equal(probabilities.array[2] > 0.5, mask == 3)
    assert (out / "overlays" / f"{case.name}.png").read_bytes().startswith(b"\x89PNG")


def test_tuned_postprocessing_applies_unless_the_quality_is_exact(make_model, make_cases, tmp_path):
    model, (case,) = make_model(), make_cases()
    write_postprocessing(model, Postprocessing(least_enhancing_mm3=1e6))
    runs = [({}, False), ({"postprocess": False}, True), ({"quality": "exact"}, True)]
    for number, (options, enhancing) in enumerate([*runs, ({"quality": "exact", "postprocess": True}, False)]):
        result = predict(case, model, tmp_path / str(number), **options)
        assert (3 in voxels(result.masks[case.name])) == enhancing
        assert ("mL from ET, and left 0" in (tmp_path / str(number) / "volumes.csv").read_text()) != enhancing


def test_a_bad_case_is_named_and_does_not_stop_the_rest(model, make_cases, out):
    lacking, blank, good, truncated = make_cases(4)
    scan(lacking, "t2").unlink()
    rewrite(scan(blank, "flair"), np.zeros_like)
    scan(truncated, "t1").write_bytes(scan(truncated, "t1").read_bytes()[:-50])
    problems = {problem.case: problem.message for problem in predict(good.parent, model, out).problems}
    assert masks_in(out) == [good.name]
    for case, cause in ((lacking, "no t2"), (blank, "flair scan is blank"), (truncated, "truncated")):
        assert cause in problems[case.name]


def test_a_second_run_does_what_is_missing_or_changed(model, make_cases, out):
    cases = make_cases(4)

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(cases[0].parent, model, out, progress=interrupt)
    written = masks_in(out)
    assert 0 < len(written) < 4
    assert predict(cases[0].parent, model, out).kept == written
    (out / f"{cases[0].name}.nii.gz").unlink()
    rewrite(scan(cases[1], "t1"), np.flip)
    scan(cases[2], "t1").unlink()
    result = predict(cases[0].parent, model, out)
    assert (result.kept, [problem.case for problem in result.problems]) == ([cases[3].name], [cases[2].name])
    assert len(masks_in(out)) == len((out / "volumes.csv").read_text().splitlines()) - 1 == 4


def test_masks_made_in_another_way_are_neither_kept_nor_replaced_unasked(model, make_model, make_cases, tmp_path, out):
    first, second = make_cases(2)
    mask, other = predict(first.parent, model, out).masks[first.name], Model(make_model())
    before, namesake = mask.read_bytes(), shutil.copytree(first, tmp_path / "elsewhere" / first.name)
    rewrite(scan(namesake, "t1"), np.flip)
    for source, by, options, cause in (
        (first.parent, other, {}, "another model"),
        (first, other, {"overwrite": True}, "would mix"),
        (first, model, {"quality": "exact", "overwrite": True}, "would mix"),
        (first.parent, model, {"quality": "exact"}, "another quality"),
        (namesake, model, {}, "other scans"),
    ):
        with pytest.raises(CrswinError, match=cause):
            predict(source, by, out, **options)
    assert mask.read_bytes() == before
    rewrite(mask, np.flip)
    with pytest.raises(CrswinError, match="edited since"):
        predict(first, model, out)
    scan(second, "t2").unlink()
    assert list(predict(first.parent, other, out, overwrite=True).masks) == masks_in(out) == [first.name]
    assert mask.read_bytes() != before


def test_a_container_gets_masks_and_nothing_else(model, make_cases, out):
    (case,) = make_cases()
    predict(find_cases(case).cases, model, out, masks_only=True, labels="2021")
    assert [file.name for file in out.iterdir()] == [f"{case.name}.nii.gz"]
    assert 4 in voxels(out / f"{case.name}.nii.gz")


def test_reading_overlaps_computing_with_few_cases_in_memory():
    begun, held, written = [threading.Event() for _ in range(31)], [], []
    begun[-1].set()

    def read(item):
        begun[item].set()
        held.append(item - len(written))
        return item

    outcomes = overlapped(range(30), read, lambda item: begun[item + 1].wait(30), lambda _, ok: written.append(ok), 2)
    assert [item for item, _ in outcomes] == list(range(30))
    assert written == [True] * 30
    assert max(held) <= 5
