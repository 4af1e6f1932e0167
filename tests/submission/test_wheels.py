import subprocess
import sys
from importlib import metadata
from pathlib import Path

from crswin_nnunet.submission.wheels import installed_versions, write_wheel

ROOT = Path(__file__).parents[2]


def test_the_wheel_installs_every_file_of_the_tree_and_its_entry_points(tmp_path):
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, write_wheel(tmp_path)], check=True, capture_output=True)
    for folder in ("crswin_nnunet", "evaluation", "plans", "preprocessing", "trainers"):
        site = tmp_path / "site" / ("" if folder == "crswin_nnunet" else "crswin_nnunet")
        for path in (ROOT / folder).rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                assert (site / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    (installed,) = metadata.distributions(path=[str(tmp_path / "site")])
    assert {point.group for point in installed.entry_points} == {"console_scripts", "torch.backends"}


def test_pins_cover_indirect_needs_and_leave_out_extras():
    versions = installed_versions()
    assert str(versions["nnunetv2"]) == metadata.version("nnunetv2")
    assert {"torch", "acvl-utils", "mpmath", "pydantic-core", "zlib-ng"} <= versions.keys()
    assert not {"pytest", "medpy", "nvflare", "crswin-nnunet"} & versions.keys()
