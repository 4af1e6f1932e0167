"""From a download in the labels of 2021 to a scored upload for 2023, and to containers run as organisers run them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.environment import environment
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import read_postprocessing, write_postprocessing
from crswin_nnunet.preprocessing.phantoms import write_phantoms

SHAPE = (24, 24, 24)
UID = 43210  # has no account
NAMESPACES = ["unshare", "--mount", "--net", "--ipc", "--pid", "--fork"]


def crswin(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def means(folder):
    return json.loads((folder / "summary.json").read_text())["regions"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("end to end")
    write_phantoms(root / "training", 25, SHAPE, name="BraTS2021_{:05d}")
    write_phantoms(root / "truth", 3, SHAPE, name="BraTS-GLI-{:05d}-000", labels="2023", first=100)
    shutil.copytree(root / "truth", root / "inputs", ignore=shutil.ignore_patterns("*-seg.nii.gz"))
    with environment({f"nnUNet_{tree}": str(root / tree) for tree in ("raw", "preprocessed", "results")}):
        crswin("import", root / "training", "--dataset", 1)
    limits = ["--epochs", 1, "--set", "iterations_per_epoch=200", "--set", "validation_iterations=1", "--seed", 0]
    crswin("run", next((root / "raw").glob("Dataset*")), "-o", root / "run", *limits)
    return root


@pytest.fixture(scope="module")
def bundle(root):
    """With settings that no mask of this model would pass unchanged, so that losing them on the way would show."""
    shutil.copytree(root / "run/model", root / "model")
    settings = Postprocessing(thresholds={"WT": 0.8}, smallest_mm3={"ET": 5}, protocol="2023-GLI")
    write_postprocessing(root / "model", settings)
    crswin("export", root / "model", "-o", root / "bundle")
    crswin("predict", root / "inputs", "-m", root / "bundle", "-o", root / "expected")
    return root / "bundle"


def test_import_train_tune_export_predict_pack_check_and_score(root, tmp_path):
    assert read_postprocessing(root / "run/model").settings.protocol == "2021"
    assert "Tuned on other patients" in crswin("tune", root / "run", "--protocol", "2023-GLI")
    crswin("export", root / "run/model", "-o", tmp_path / "bundle")
    assert read_postprocessing(tmp_path / "bundle") == read_postprocessing(root / "run/model")
    assert read_postprocessing(tmp_path / "bundle").settings.protocol == "2023-GLI"

    crswin("predict", root / "inputs", "-m", tmp_path / "bundle", "-o", tmp_path / "masks")
    challenge = ["--inputs", root / "inputs", "--challenge", "2023-GLI"]
    crswin("submit", "pack", tmp_path / "masks", *challenge, "-o", tmp_path / "upload.zip")
    assert "all 3 case(s)" in crswin("submit", "check", tmp_path / "upload.zip", *challenge)
    shutil.unpack_archive(tmp_path / "upload.zip", tmp_path / "unpacked")
    cases = [case.name for case in (root / "inputs").iterdir()]
    assert {path.name for path in (tmp_path / "unpacked").iterdir()} == {f"{case}.nii.gz" for case in cases}
    for folder in ("masks", "unpacked"):
        crswin("evaluate", tmp_path / folder, root / "truth", "--no-overlays", "-o", tmp_path / f"{folder} scores")
    scores = means(tmp_path / "unpacked scores")
    assert scores == means(tmp_path / "masks scores")
    assert min(scores[region]["dice"]["mean"] for region in ("ET", "TC", "WT")) > 0.5


def test_a_runs_scores_are_of_plain_masks_and_its_tuning_lasts_as_long_as_its_weights(root, bundle, tmp_path):
    run = Path(shutil.copytree(root / "run", tmp_path / "run", symlinks=True))
    command = ["run", next((root / "raw").glob("Dataset*")), "-o", run]
    chosen = read_postprocessing(bundle).settings
    write_postprocessing(run / "model", chosen)
    output = crswin(*command, "--protocol", "2021")
    assert "of plain masks" in output and "The tuning for 2023-GLI was kept" in output
    assert read_postprocessing(run / "model").settings == chosen
    assert means(run) == means(root / "run")

    assert "On 10 patients" in crswin(*command, "--folds", 1, "--epochs", 1, "--minutes", 1e-6)
    assert read_postprocessing(run / "model").settings.protocol == "2021"


def test_masks_that_were_filtered_already_are_not_tuned_on(root, bundle):
    with pytest.raises(CrswinError, match="post-processed already"):
        crswin("tune", root / "expected", root / "truth", "-m", bundle)


def test_a_context_holds_all_that_its_dockerfile_copies_and_nothing_private(root, bundle, tmp_path):
    output = crswin("submit", "container", "-m", bundle, "--challenge", "fets", "--image", "a/b:1", "-o", tmp_path)
    assert "was tuned for 2023-GLI" in output
    dockerfile = (tmp_path / "Dockerfile").read_text().splitlines()
    copied = [line.split()[1] for line in dockerfile if line.startswith("COPY")]
    assert len(copied) == 4 and all((tmp_path / name).exists() for name in copied)
    assert all("==" in line for line in (tmp_path / "requirements.txt").read_text().splitlines()[1:])
    with tarfile.open(tmp_path / "mlcube.tar.gz") as tarball:
        cube = yaml.safe_load(tarball.extractfile("mlcube.yaml"))
    assert cube["docker"]["image"] == "a/b:1"
    assert set(cube["tasks"]["infer"]["parameters"]["inputs"]) == {"data_path", "checkpoint_path", "parameters_file"}
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert b"BraTS2021_0" not in path.read_bytes() and root.name.encode() not in path.read_bytes()

    refusals = {"not an empty folder": ("2021", tmp_path), "have only t1ce": ("2024-MEN-RT", tmp_path / "new")}
    for message, (challenge, folder) in refusals.items():
        with pytest.raises(CrswinError, match=message):
            crswin("submit", "container", "-m", bundle, "--challenge", challenge, "-o", folder)


def in_container(context, mounts, arguments, writable, as_root):
    """Run the entry point with no network, account, home or /tmp, and with 64 MB of shared memory.

    The context's wheel comes ahead of this environment, and only the mount ``writable`` can be written to.
    """
    zipfile.ZipFile(next(context.glob("*.whl"))).extractall(context.with_name("site"))
    system = [
        path for path in ("/usr", "/bin", "/lib", "/lib64", "/sys", sys.base_prefix, sys.prefix) if Path(path).exists()
    ]
    mounts = {path: path for path in system} | {"/opt/crswin": context, "/site": context.with_name("site")} | mounts
    root = context.with_name("root")
    root.mkdir()
    steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "none", root], ["mkdir", "-p", root / "proc", root / "dev/shm"]]
    for inside, outside in mounts.items():
        steps += [["mkdir", "-p", f"{root}{inside}"], ["mount", "--bind", outside, f"{root}{inside}"]]
        steps += [["mount", "-o", f"remount,bind,{'rw' if inside == writable else 'ro'}", f"{root}{inside}"]]
    for device in ("/dev/null", "/dev/urandom"):
        steps += [["touch", f"{root}{device}"], ["mount", "--bind", device, f"{root}{device}"]]
    steps += [
        ["mount", "-t", "proc", "none", root / "proc"],
        ["mount", "-t", "tmpfs", "-o", "size=64m,mode=1777", "none", root / "dev/shm"],
        ["mount", "-o", "remount,ro", root],
    ]
    user = [] if as_root else ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
    python = ["env", "-i", "PYTHONPATH=/site", "OMP_NUM_THREADS=1", sys.executable, "/opt/crswin/entrypoint.py"]
    steps += [["exec", "chroot", root, *user, *python, *arguments]]
    script = "\n".join(shlex.join(map(str, step)) for step in steps)
    return subprocess.run([*NAMESPACES, "sh", "-ec", script], capture_output=True, text=True)


@pytest.fixture(scope="module")
def namespaces():
    probe = [*NAMESPACES, "setpriv", f"--reuid={UID}", "true"]
    if not (shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0):
        pytest.skip("a container's conditions need root, unshare and setpriv")


@pytest.mark.parametrize(
    ("challenge", "scan", "mask", "enhancing"),
    [
        ("2020", "{}.nii.gz", "results/tumor_crswin_class", 4),
        ("2021", "BraTS2021_00100_{}.nii.gz", "00100", 4),
        ("fets", "any name/subject_brain_{}.nii.gz", "any name", 4),
        ("2025-PED", "BraTS-PED-00100-000/BraTS-PED-00100-000-{}.nii.gz", "BraTS-PED-00100-000", 1),
    ],
)
@pytest.mark.usefixtures("namespaces")
def test_the_entry_point_keeps_each_contract(challenge, scan, mask, enhancing, root, bundle, tmp_path):
    crswin("submit", "container", "-m", bundle, "--challenge", challenge, "-o", tmp_path / "context")
    case, data = root / "inputs/BraTS-GLI-00100-000", tmp_path / "data"
    for new, old in {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair"}.items():
        target = data / scan.format(new if challenge == "2025-PED" else old)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(case / f"{case.name}-{new}.nii.gz", target)
    output = data if challenge == "2020" else tmp_path / "masks"
    output.mkdir(exist_ok=True)
    os.chown(output, UID, UID)
    mounts, arguments = {"/input": data, "/output": output}, []
    if challenge == "2020":
        mounts = {"/data": data}
    if challenge == "fets":
        mounts = {"/io0": data, "/io1": output}
        arguments = ["infer", "--data_path=/io0", "--checkpoint_path=/none", "--output_path=/io1"]
    if has_bad_case := challenge == "2025-PED":
        shutil.copytree(root / "inputs/BraTS-GLI-00101-000", data / "bad", ignore=shutil.ignore_patterns("*-t2f.*"))
    before = set(output.rglob("*"))

    process = in_container(tmp_path / "context", mounts, arguments, list(mounts)[-1], as_root=challenge == "2021")
    assert process.returncode == has_bad_case, process.stderr
    assert ("has no flair scan" in process.stderr) == has_bad_case
    (written,) = (path for path in set(output.rglob("*")) - before if path.name != "results")
    assert (written, written.stat().st_uid) == (output / f"{mask}.nii.gz", UID)
    expected = voxels(root / f"expected/{case.name}.nii.gz")
    assert (expected == 3).sum() > 10
    for found, wanted in ((voxels(written) > 0, expected > 0), (voxels(written) == enhancing, expected == 3)):
        assert (found != wanted).sum() <= 2  # The number of threads may tip a voxel.
