"""The built package, installed outside the checkout and driven by the stock commands."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
MAPPED = ("evaluation", "plans", "preprocessing", "trainers")
BIN = Path(sys.executable).parent
TRAINERS = ("nnUNetTrainerCRSwin2VT", "nnUNetTrainerDoubleAttentionDenseUNet", "nnUNetTrainerBaseline")

# What each part may import of ours, besides the top-level modules.
LAYERS = {
    "brats": set(),
    "networks": set(),
    "reports": {"brats"},
    "evaluation": {"brats", "reports"},
    "preprocessing": {"brats"},
    "plans": {"networks", "preprocessing"},
    "trainers": {"plans", "networks"},
    "inference": {"brats", "networks", "reports", "evaluation", "preprocessing", "plans", "trainers"},
}
LAYERS["submission"] = {"brats", "evaluation", "inference"}
LAYERS["federated"] = set(LAYERS)
LAYERS["workflows"] = set(LAYERS)
LAYERS["cli"] = set(LAYERS)


def sources():
    """The files of the tree, by their name in the installed package."""
    found = {}
    for folder in ("crswin_nnunet", *MAPPED):
        prefix = "" if folder == "crswin_nnunet" else "crswin_nnunet/"
        files = (file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts)
        found |= {prefix + file.relative_to(ROOT).as_posix(): file for file in files}
    return found


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def call(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def pip(*arguments):
    return call(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A copy of the checkout, so that building leaves nothing in the real one."""
    copy = tmp_path_factory.mktemp("tree")
    for file in (*sources().values(), *(ROOT / name for name in ("setup.cfg", "pyproject.toml", "README.md"))):
        (copy / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy / file.relative_to(ROOT))
    return copy


@pytest.fixture(scope="module")
def wheel(tree, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", tree, "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pip("install", wheel, "--target", folder)
    return folder


@pytest.fixture
def installed(site, tmp_path, monkeypatch):
    """Runs a command with the installed wheel ahead of any other copy of the package."""
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("PATH", os.pathsep.join([str(site / "bin"), str(BIN), os.environ["PATH"]]))
    monkeypatch.chdir(tmp_path)
    assert call(sys.executable, "-c", "import crswin_nnunet.plans as p; print(p.__file__)").startswith(str(site))
    return call


def test_imports_point_down_the_layers():
    for name, file in sources().items():
        if file.suffix == ".py":
            part = name.split("/")[1]
            ours = {path[1] for path in imported(file) if path[0] == "crswin_nnunet" and path[1] in LAYERS}
            assert ours <= LAYERS.get(part, set()) | {part}, name


def test_networks_need_only_torch_and_einops():
    used = {path[0] for file in (ROOT / "crswin_nnunet/networks").glob("*.py") for path in imported(file)}
    assert used - sys.stdlib_module_names == {"crswin_nnunet", "torch", "einops"}


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import crswin_nnunet.cli.app", {"torch", "numpy", "nnunetv2"}),
        ("import torch", {"crswin_nnunet.networks", "nnunetv2.training", "pydantic", "scipy"}),
    ],
)
def test_start_up_imports_nothing_heavy(installed, statement, unwanted):
    assert not unwanted & set(installed(sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)").split())


def test_the_wheel_holds_exactly_the_tree(wheel):
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == set(sources())


def test_an_install_from_git_equals_the_wheel(tree, site, tmp_path):
    call("git", "init", cwd=tree)
    call("git", "add", "crswin_nnunet", *MAPPED, "setup.cfg", "pyproject.toml", "README.md", cwd=tree)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test", cwd=tree)
    pip("install", f"git+{tree.as_uri()}", "--target", tmp_path)
    entry_points = next(site.glob("*.dist-info/entry_points.txt")).relative_to(site)
    for name in (*sources(), entry_points):
        assert (tmp_path / name).read_bytes() == (site / name).read_bytes()


def test_the_demo_learns_and_says_that_it_is_synthetic(installed, tmp_path):
    assert "synthetic" in installed("crswin", "demo")
    assert "synthetic" in (tmp_path / "crswin-demo/report.html").read_text()
    rows = np.genfromtxt(tmp_path / "crswin-demo/cases.csv", delimiter=",", names=True, usecols=["dice"])
    assert rows["dice"].mean() > 0.5


def test_doctor_tells_working_discovery_from_broken(installed, monkeypatch, tmp_path):
    report = subprocess.run(["crswin", "doctor"], capture_output=True, text=True).stdout
    assert report.startswith("ok      discovery")
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "absent"))
    broken = subprocess.run(["crswin", "doctor"], capture_output=True, text=True)
    assert broken.returncode == 1
    assert "Unset TORCH_DEVICE_BACKEND_AUTOLOAD" in broken.stdout
    assert "absent is not a folder" in broken.stdout


def configure(installed, settings, *options):
    installed(
        "crswin", "configure", 7, *options, *(f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    )


def stock_predict(installed, output, *options):
    images = Path(os.environ["nnUNet_raw"], "Dataset007_Phantoms/imagesTr")  # noqa: SIM112
    model = ("-d", 7, "-c", "3d_fullres", "-f", 0, "-device", "cpu")
    installed("nnUNetv2_predict", *model, "-i", images, "-o", output, "-npp", 0, "-nps", 0, *options)
    return images


def test_the_paper_preset_plans_trains_continues_and_predicts(installed, preprocessed, tiny, tmp_path):
    installed("nnUNetv2_plan_and_preprocess", "-d", 7, "-pl", "CRSwin2VTPaperPlanner", "-np", 1)
    ours = ("-p", "CRSwin2VTPaperPlans", "-tr", "nnUNetTrainerCRSwin2VTPaper", "-device", "cpu")
    configure(installed, tiny | {"epochs": 1}, *ours[:2])
    installed("nnUNetv2_train", 7, "3d_fullres", 0, *ours)
    configure(installed, {"epochs": 2}, *ours[:2])
    log = installed("nnUNetv2_train", 7, "3d_fullres", 0, *ours, "--c")
    assert ("Epoch 0" in log, "Epoch 1" in log) == (False, True)
    images = stock_predict(installed, "stock", *ours)
    installed(
        "crswin", "predict", images, "-m", next(tmp_path.glob("results/*/*Paper*")), "-o", "ours", "--quality=exact"
    )
    masks = sorted(Path("stock").glob("*.nii.gz"))
    assert len(masks) == 5
    for mask in masks:
        stock, own = (nibabel.load(Path(folder, mask.name)).get_fdata() for folder in ("stock", "ours"))
        # In the corners of the crop, nnU-Net's float16 sums round this barely trained model's small logits to 0.
        brain = nibabel.load(images / mask.name.replace(".nii", "_0000.nii")).get_fdata() != 0
        assert stock[brain].any()
        assert (stock != own)[brain].mean() < 1e-3


def test_models_on_stock_plans_are_compared_ensembled_and_exported(installed, preprocessed, tiny, tmp_path):
    configure(installed, tiny | {"epochs": 1})
    for trainer in TRAINERS:
        installed("nnUNetv2_train", 7, "3d_fullres", 0, "-tr", trainer, "--npz", "-device", "cpu")
    chosen = ("-c", "3d_fullres", "-f", 0)
    installed("nnUNetv2_find_best_configuration", 7, *chosen, "-tr", *TRAINERS, "-np", 1)
    results = tmp_path / "results/Dataset007_Phantoms"
    compared = json.loads((results / "inference_information.json").read_text())["all_results"]
    assert {f"{trainer}__nnUNetPlans__3d_fullres" for trainer in TRAINERS} < set(compared)
    for trainer in TRAINERS:
        stock_predict(installed, trainer, "-tr", trainer, "--save_probabilities", "--disable_tta")
    installed("nnUNetv2_ensemble", "-i", *TRAINERS, "-o", "ensemble", "-np", 1)
    assert len(list(Path("ensemble").glob("*.nii.gz"))) == 5
    installed("nnUNetv2_export_model_to_zip", "-d", 7, *chosen, "-tr", TRAINERS[0], "-o", "model.zip")
    assert any(name.endswith("checkpoint_final.pth") for name in zipfile.ZipFile("model.zip").namelist())
