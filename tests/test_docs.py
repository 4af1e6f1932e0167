"""The commands and Python examples of the README and the docs, as they are written, on phantoms."""

import glob
import importlib.metadata
import os
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.federated.pacing import Pacer
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.trainers import cr_swin2_vt
from crswin_nnunet.trainers.schedule import Budget

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
SHAPE = (20, 24, 28)
SETTING_UP = ("pip", "make", ".ci/run")
# They need certificates and a network namespace, in which tests/federated/flare runs them.
DEPLOYMENT = re.compile(r"crswin federate (server|site|start|status|run .*--engine flare)")


def examples(page):
    """Each Python block, and each line of the shell blocks."""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        yield from ((language, part) for part in ([block] if language == "python" else block.splitlines()))


def shell(line, patch):
    words = shlex.split(os.path.expandvars(line), comments=True)
    program, *arguments = (match for word in words for match in (glob.glob(word) or [word]))  # noqa: PTH207
    if DEPLOYMENT.match(line):
        typer.main.get_command(app).commands["federate"].commands[arguments[1]].make_context("crswin", arguments[2:])
    elif program == "crswin":
        result = CliRunner().invoke(app, arguments + ["--public-shape", *map(str, SHAPE)] * ("--epsilon" in line))
        assert result.exit_code == 0, (line, result.output, result.exception)
    elif program.startswith("nnUNetv2_"):
        patch.setattr(sys, "argv", [program, *arguments, *["-device", "cpu"] * (program == "nnUNetv2_train")])
        importlib.metadata.distribution("nnunetv2").entry_points[program].load()()
    elif program == "python":  # a benchmark, which needs real cases and an idle machine
        assert (ROOT / arguments[0]).is_file()
    else:
        assert program in SETTING_UP


def follow(page, folder, patch):
    """Training is cut to two steps or one round, and nothing is downloaded."""

    def two_steps(trainer):
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 2, 1
        stock_training(trainer)

    def one_step(*arguments):
        return {site: work._replace(steps=1) for site, work in assign(*arguments).items()}

    stock_training, assign = nnUNetTrainer.run_training, Pacer.assign
    patch.setattr(nnUNetTrainer, "run_training", two_steps)
    patch.setattr(Budget, "spent", property(lambda budget: budget.position.step >= 2))
    patch.setattr(Pacer, "assign", one_step)
    patch.setattr(Pacer, "is_over", lambda _, spent: spent.rounds > 0)
    patch.setattr(cr_swin2_vt, "load_swin_t", lambda *_: [])
    patch.setattr("torch.set_num_threads", lambda _: None)  # nnUNetv2_train would take every core from here on
    patch.setattr("secrets.randbits", random.Random(0).getrandbits)  # the pages give no --seed
    patch.chdir(folder)
    for tree in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        patch.setenv(tree, str(folder / tree))
    patch.setenv("CRSWIN_LEDGER", str(folder / "ledger.sqlite"))
    patch.setenv("nnUNet_n_proc_DA", "1")
    for language, example in examples(page) if page else ():
        if language == "python":
            exec(example, {"__name__": "__main__"})
        else:
            shell(example, patch)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """What the pages take the reader to have, after the README's commands have run there."""
    folder = tmp_path_factory.mktemp("home")
    cases = write_phantoms(folder / "BraTS2021", 25, SHAPE, name="BraTS2021_{:05d}")
    (folder / "sites.csv").write_text("site,case\n" + "".join(f"{n % 3},{c.name}\n" for n, c in enumerate(cases)))
    write_phantoms(folder / "BraTS2020", 6, SHAPE, name="BraTS20_Training_{:03d}")
    write_phantoms(folder / "FeTS2022", 5, SHAPE, name="FeTS2022_{:05d}")
    write_phantoms(folder / "ValidationData", 2, SHAPE, name="FeTS2022_{:05d}", first=200)
    write_phantoms(folder / "BraTS2023-Validation", 2, SHAPE, name="BraTS-GLI-{:05d}-000", labels="2023")
    (case,) = write_phantoms(folder / "NewCases", 1, SHAPE, name="BraTS2021_{:05d}", first=100)
    for name in ("t1", "t1ce", "t2", "flair"):
        shutil.copy(case / f"{case.name}_{name}.nii.gz", folder / f"{name}.nii.gz")
    for name in ("References", "theirs"):
        (folder / name).mkdir()
        shutil.copy(case / f"{case.name}_seg.nii.gz", folder / name / f"{case.name}.nii.gz")
    with pytest.MonkeyPatch.context() as patch:
        follow(None, folder, patch)
        shell("crswin import FeTS2022 --dataset 137", patch)
        shell(
            "nnUNetv2_plan_and_preprocess -d 137 -fpe CRSwinFingerprintExtractor -preprocessor_name CRSwinPreprocessor",
            patch,
        )
        follow(README, folder, patch)
    shutil.copytree(folder, folder.with_name("home as it was"), symlinks=True)
    return folder


def test_the_readme(home):
    for result in ("run/report.html", "masks/*.nii.gz", "nnUNet_results/*/*CRSwin2VT*/fold_0/validation/*.nii.gz"):
        assert list(home.glob(result))


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_a_page(page, home, monkeypatch):
    shutil.rmtree(home)
    shutil.copytree(home.with_name("home as it was"), home, symlinks=True)
    monkeypatch.setattr(nnUNetTrainer, "perform_actual_validation", lambda *_: None)  # as the README's command has done
    follow(page, home, monkeypatch)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
