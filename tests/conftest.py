import os
import shutil
import uuid
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def temporary_ledger(tmp_path_factory, monkeypatch):
    """No test may read or charge the user's own privacy ledger."""
    monkeypatch.setenv("CRSWIN_LEDGER", str(tmp_path_factory.getbasetemp() / f"ledger-{uuid.uuid4().hex}.sqlite"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real BraTS cases and official scores: see docs/development.md."""
    folder = os.environ.get("CRSWIN_TEST_DATA")
    if not folder:
        pytest.skip("CRSWIN_TEST_DATA is not set")
    return Path(folder).resolve(strict=True)


@pytest.fixture(scope="session")
def tiny():
    """Settings under which a trainer takes four steps of a network with a few thousand weights."""
    architecture = {"width": 8, "depths": [2, 1], "swin_heads": [2, 2], "cswin_heads": [2, 2], "stripe_widths": [1, 0]}
    architecture |= {"drop_path": 0.2, "detail_widths": [4, 8]}
    recipe = {"architecture": architecture, "vat": {"every": 2}, "pretrained": None}
    return {"epochs": 2, "iterations_per_epoch": 2, "validation_iterations": 1, "seed": 1, "cr_swin2_vt": recipe}


@pytest.fixture(scope="session")
def stock_dataset(tmp_path_factory):
    """nnU-Net's variables for dataset 7: five phantoms, planned and preprocessed by stock nnU-Net. Do not change it."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as stock
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    from crswin_nnunet.environment import environment
    from crswin_nnunet.preprocessing.dataset_import import import_dataset
    from crswin_nnunet.preprocessing.phantoms import write_phantoms

    root = tmp_path_factory.mktemp("nnunet")
    write_phantoms(root / "download", 5, shape=(20, 24, 28))
    import_dataset(root / "download", root / "nnUNet_raw" / "Dataset007_Phantoms")
    variables = {name: str(root / name) for name in ("nnUNet_raw", "nnUNet_preprocessed")}
    with environment(variables):
        extractor = DatasetFingerprintExtractor(7, 1)
        extractor.num_foreground_voxels_for_intensitystats = 1e4
        extractor.run()
        stock.plan_experiment_dataset(7)
        stock.preprocess_dataset(7, configurations=["3d_fullres", "2d"], num_processes=[1])
    return variables


@pytest.fixture
def preprocessed(stock_dataset, tmp_path, monkeypatch):
    """A copy of dataset 7's preprocessed folder, with nnU-Net's variables set to it and to empty results."""
    shutil.copytree(stock_dataset["nnUNet_preprocessed"], tmp_path / "preprocessed")
    monkeypatch.setenv("nnUNet_raw", stock_dataset["nnUNet_raw"])
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    monkeypatch.setenv("nnUNet_results", str(tmp_path / "results"))
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    return tmp_path / "preprocessed" / "Dataset007_Phantoms"


@pytest.fixture
def make_trainer(preprocessed, tiny, monkeypatch):
    """Builds a trainer as ``nnUNetv2_train`` does, on stock plans with the tiny settings and any ``KEY=VALUE``."""
    import torch
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
    from nnunetv2.training.logging.nnunet_logger import LocalLogger

    from crswin_nnunet.plans.configure import configure, parse_assignments
    from crswin_nnunet.plans.settings import merged

    monkeypatch.setattr(LocalLogger, "plot_progress_png", lambda *_: None)  # it takes longer than the training

    def make(
        *assignments,
        name="nnUNetTrainerCRSwin2VT",
        fold=0,
        resume=False,
        configuration="3d_fullres",
        base=tiny,
        device="cpu",
    ):
        settings = merged(base, parse_assignments(assignments))
        configure(preprocessed / "nnUNetPlans.json", configuration, settings, reset=True)
        trainer = get_trainer_from_args("7", configuration, fold, name, "nnUNetPlans", resume, torch.device(device))
        maybe_load_checkpoint(trainer, resume, validation_only=False)
        return trainer

    return make
