import json
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIOWithReorient

from crswin_nnunet.brats.datasets import describe_dataset
from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import read_labels, write_mask
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import evaluate, get_protocol
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import POSTPROCESSING_JSON, read_postprocessing
from crswin_nnunet.workflows.tune import tune

LABELS = CONVENTIONS["2023"]
GRID = Grid((36, 32, 28), (2.0, 1.0, 1.0), (0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0))


def tumour(enhancing=True):
    mask = np.zeros(GRID.shape, np.uint8)
    mask[2:16, 2:16, 2:16], mask[4:14, 4:14, 4:14], mask[6:12, 6:12, 6:12] = 2, 1, 3 if enhancing else 1
    return mask


def with_speck(voxels, label=3):
    mask = tumour()
    mask[24, 24, 26 : 26 + voxels] = label
    return mask


def write_pairs(root, pairs, name="BraTS-GLI-{:05d}-000", folder="masks"):
    for number, masks in pairs.items() if isinstance(pairs, dict) else enumerate(pairs):
        for side, mask in zip((folder, "references"), masks, strict=True):
            write_mask(mask, GRID, root / side / f"{name.format(number)}.nii.gz")
    return root / folder, root / "references"


def model_at(folder, folds=(0,)):
    for fold in folds:
        (folder / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
        (folder / f"fold_{fold}/checkpoint_final.pth").write_bytes(b"weights")
    (folder / "dataset.json").write_text(json.dumps(describe_dataset(LABELS, LABELS.sequences, 1)))
    return folder


def test_specks_get_a_filter_one_step_above_the_mildest_that_removes_them(tmp_path):
    model = model_at(tmp_path / "model")
    folders = write_pairs(tmp_path, [(with_speck(3 + number % 2, 2), tumour()) for number in range(6)])
    tuning = tune(*folders, model=model, output=tmp_path / "scores").tuning
    assert read_postprocessing(model).settings == Postprocessing(smallest_mm3={"WT": 20}, protocol="2023-GLI")
    assert tuning.plain.mean("lesionwise_dice", "WT") == pytest.approx(0.5, abs=0.001)
    assert tuning.held_out.mean("lesionwise_dice") == 1
    assert "0.833 to 1.000" in (tmp_path / "scores/report.html").read_text()
    assert "BraTS" not in (model / POSTPROCESSING_JSON).read_text()


def test_a_case_is_scored_with_settings_that_never_saw_its_patient(tmp_path):
    pairs = {f"{number:05d}-000": (with_speck(2), tumour()) for number in range(6)}
    pairs |= {f"00009-00{visit}": (with_speck(9), tumour()) for visit in range(3)}
    tuning = tune(*write_pairs(tmp_path, pairs, "BraTS-GLI-{}")).tuning
    # Only the last patient shows the need for the larger filter, so none of their scans may profit from it.
    assert (tuning.patients, tuning.settings.smallest_mm3["WT"]) == (7, 50)
    assert (tuning.held_out.values("lesionwise_dice")[:, -1] == 1).tolist() == [True] * 6 + [False] * 3


@pytest.mark.parametrize("name", ["2024-GLI", "2024-MET", "2025-PED", "2025-MEN-RT", "2026-MET"])
def test_other_protocols_lose_a_false_lesion_too(name, tmp_path):
    convention = get_protocol(name).convention
    reference, prediction = ((tumour() > 0) * np.uint8(convention.painted_values[0]) for _ in range(2))
    prediction[23:27, 26:30, 28:34] = convention.painted_values[0]
    folders = write_pairs(tmp_path, [(prediction, reference)] * 5, "case{}")
    tuning = tune(*folders, protocol=name).tuning
    assert tuning.held_out.mean("lesionwise_dice", convention.region_names[0]) == 1
    # MEN-RT does not charge false positives, so there is nothing to gain.
    assert tuning.settings.smallest_mm3 == ({} if name == "2025-MEN-RT" else {"WT": 500})


def test_a_gain_on_few_patients_changes_nothing(tmp_path):
    model = model_at(tmp_path / "model")
    folders = write_pairs(tmp_path, [(with_speck(2 * (number < 3)), tumour()) for number in range(8)])
    tuning = tune(*folders, model=model).tuning
    assert tuning.candidate.changes and tuning.p_value == pytest.approx(1 / 8, abs=0.01)
    assert read_postprocessing(model).settings == Postprocessing(protocol="2023-GLI")


def test_the_rule_for_little_enhancing_tumour_is_found_where_no_size_would_do(tmp_path):
    false, scattered = tumour(False), tumour(False)
    false[6:8, 6:8, 6:9] = 3  # 24 mm³ in one piece
    scattered[4:14:2, 4:14:2, 4:14:2] = 3  # 250 mm³ in single voxels
    folders = write_pairs(tmp_path, [(false, tumour(False))] * 6 + [(scattered, scattered)] * 6)
    settings = tune(*folders, protocol="2021", labels="2023").tuning.settings
    assert settings == Postprocessing(least_enhancing_mm3=50, protocol="2021")


@pytest.fixture
def results(tmp_path):
    """Two folds as nnU-Net validates them, with probabilities in its reader's orientation. The oedema is too wide."""
    model = model_at(tmp_path / "results", (0, 1, "all"))
    wide = tumour()
    wide[2:16, 2:16, 16:20] = 2
    for fold, numbers in {"0": (0, 1, 2), "1": (3, 4, 5), "all": (6,)}.items():
        folder, references = write_pairs(
            tmp_path, dict.fromkeys(numbers, (wide, tumour())), folder=f"results/fold_{fold}/validation"
        )
        masks = sorted(folder.iterdir())
        for mask in masks:
            turned = [SimpleITKIOWithReorient().read_seg(str(path))[0][0] for path in (mask, references / mask.name)]
            regions = [0.55 * np.isin(turned[0], v) + 0.4 * np.isin(turned[1], v) for v in LABELS.regions.values()]
            np.savez(folder / mask.name.replace(".nii.gz", ".npz"), probabilities=np.float32(regions))
        listing = [{"reference_file": str(references / mask.name)} for mask in masks]
        (folder / "summary.json").write_text(json.dumps({"metric_per_case": listing}))
    return model


def test_a_results_folder_is_tuned_on_its_numbered_folds(results):
    assert not tune(results, masks_only=True).tuning.settings.changes
    tuning = tune(results, store=False).tuning
    assert (len(tuning.held_out.cases), tuning.held_out.mean("dice")) == (6, 1)
    assert not read_postprocessing(results).settings.changes
    tune(results)
    assert read_postprocessing(results).settings == Postprocessing(thresholds={"WT": 0.6}, protocol="2023-GLI")

    next(results.glob("fold_1/validation/*.npz")).unlink()
    assert "Thresholds were not tuned: 1 of 6" in tune(results).notes[-1]


def test_what_cannot_be_tuned_on_is_named_and_nothing_is_stored(results, tmp_path):
    def refused(message, *arguments, **options):
        with pytest.raises(CrswinError, match=message):
            tune(*arguments, **options)

    references = tmp_path / "references"
    refused("its own training cases", results / "fold_all/validation", references)
    refused("at least 5 patients", results / "fold_0/validation", references, model=results)
    refused("also name their references", results / "fold_0/validation")
    refused("not a trained model", results, model=tmp_path)
    refused("without masks in fold_N", model_at(tmp_path / "bare"))
    damaged, stale = sorted(results.glob("fold_0/validation/*.npz"))[:2]
    damaged.write_bytes(damaged.read_bytes()[:100])
    np.savez(stale, probabilities=np.load(stale)["probabilities"][:, ::-1])
    refused("(?s)2 problem.*cannot be read.*does not give the mask", results)
    references.rename(tmp_path / "moved")
    refused("not where its summary.json says", results)
    assert not (results / POSTPROCESSING_JSON).exists()


def test_tuning_does_without_torch():
    code = "import sys, crswin_nnunet.workflows.tune; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_real_predictions_gain_on_held_out_patients(real_data, tmp_path):
    predictions, references = (real_data / "scoring/real_labels_123" / side for side in ("prediction", "reference"))
    tuning = tune(predictions, references, protocol="2023-GLI").tuning
    assert tuning.adopted and round(tuning.plain.mean("lesionwise_dice"), 2) == 0.06
    assert tuning.held_out.mean("lesionwise_dice") >= 0.68

    # One round by hand: tune on the nine others, filter the tenth's file, and score that with evaluate.
    *others, last = sorted(predictions.iterdir())
    (tmp_path / "others").mkdir()
    for path in others:
        (tmp_path / "others" / path.name).symlink_to(path)
    settings = tune(tmp_path / "others", references, protocol="2023-GLI", only_predicted=True).tuning.candidate
    mask = read_labels(last)
    sitk.WriteImage(mask.grid.image(settings.filtered(mask.array, LABELS, mask.grid.spacing)), tmp_path / last.name)
    scored = evaluate(tmp_path / last.name, references, protocol="2023-GLI")
    np.testing.assert_equal(scored.cases[0].scores.regions, tuning.held_out.cases[-1].scores.regions)
