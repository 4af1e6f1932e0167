"""Each long command, as a process of its own, under Ctrl-C, a kill, a full disk and files that lie about their size."""

import gzip
import json
import os
import resource
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import zipfile

import pytest
from typer.testing import CliRunner

from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import staged
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.workflows.run import run

CRSWIN = [sys.executable, "-P", "-m", "crswin_nnunet.cli"]
TRAINING = "--set iterations_per_epoch=2 --set validation_iterations=1 --seed 0"
# name: (the command, the output after which it is stopped, what makes its second run short)
COMMANDS = {
    "import": ("import {root}/1000 --dataset 1", "Importing", ""),
    "run": (f"run {{root}}/3 -o out/run --minutes 5 {TRAINING}", "Training", "--epochs 1"),
    "planning": (f"run {{root}}/40 -o out/run --minutes 5 {TRAINING}", "Planning", "--epochs 1"),
    "predict": ("predict {root}/40 -m {root}/run/model -o out/masks", "Predicting", ""),
    "evaluate": ("evaluate {root}/1000-copy {root}/1000 -o out/scores --workers 2 --no-overlays", "Scoring", ""),
    "tune": ("tune {root}/40-copy {root}/40 -o out/tuning --workers 2", "Trying", ""),
    "pack": ("submit pack {root}/1000 --inputs {root}/1000 --challenge 2021 --labels 2021 -o out/a.zip", "Packing", ""),
    "federate": (f"federate run {{root}}/3 --split 2 -o out/run --minutes 5 {TRAINING}", "Round 1", "--rounds 2"),
}
PARSERS = {".json": lambda path: json.loads(path.read_bytes()), ".gz": lambda path: gzip.decompress(path.read_bytes())}
PARSERS |= dict.fromkeys((".pth", ".zip", ".npz"), lambda path: zipfile.ZipFile(path).close())


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("cases")
    cases = write_phantoms(root / "3", 3, shape=(20, 24, 28), name="BraTS2021_{:05d}")
    for count in (40, 1000):
        for number in range(count):
            (folder := root / str(count) / f"BraTS2021_{number:05d}").mkdir(parents=True)
            for file in cases[number % 3].iterdir():
                os.link(file, folder / file.name.replace(file.parent.name, folder.name))
    for name in ("3", "40", "1000"):
        shutil.copytree(root / name, root / f"{name}-copy", copy_function=os.link)
    run(root / "3", root / "run", settings=tiny)
    return root


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "out"))
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def arguments(name, root):
    return [word.format(root=root) for word in COMMANDS[name][0].split()]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_command_leaves_nothing_broken_and_continues(name, stop, root, out):
    command, (_, cue, shortening) = arguments(name, root), COMMANDS[name]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([*CRSWIN, *command], env=os.environ | {"nnUNet_n_proc_DA": "1"}, **options) as process:
        try:
            assert any(cue in line for line in process.stderr)
            os.kill(process.pid, signal.SIGSTOP)
            with pytest.raises(CrswinError, match="in use by another run"):
                CliRunner().invoke(app, command, catch_exceptions=False)
            os.kill(process.pid, signal.SIGCONT)
            (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)  # a terminal signals the workers too
            said = process.communicate(timeout=60)[1]  # which ends only once every worker has closed the pipe
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == (130 if stop == signal.SIGINT else -stop) and "Traceback" not in said, said
    for file in out.rglob("*"):
        if file.suffix in PARSERS and "/.partial-" not in str(file):
            PARSERS[file.suffix](file)
    result = CliRunner().invoke(app, [*command, *shortening.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert not list(out.rglob(".partial-*"))


@pytest.mark.parametrize(
    ("name", "kilobytes"), [*((name, 16) for name in COMMANDS if name != "planning"), ("run", 200), ("run", 2000)]
)
def test_a_full_disk_is_named(name, kilobytes, root, out):
    script = f"mount -t tmpfs -o size={kilobytes}k none out"
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "sh", "-c", script]).returncode:
        pytest.skip("a small disk needs root and unshare")
    script += f" && exec {shlex.join([*CRSWIN, *arguments(name, root), *COMMANDS[name][2].split()])}"
    process = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "is full. Make room" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["import cases --dataset 1", "evaluate copy cases"])
def test_a_huge_header_and_a_gzip_bomb_are_refused_within_2_gb(command, root, out):
    shutil.copytree(root / "3", "cases")
    huge, bomb, _ = sorted(out.parent.glob("cases/*/*_seg.nii.gz"))
    content = bytearray(gzip.decompress(huge.read_bytes()))
    struct.pack_into("<3h", content, 42, 30000, 30000, 30000)
    huge.write_bytes(gzip.compress(content))
    bomb.write_bytes(bomb.read_bytes() + gzip.compress(bytes(2**26)) * 64)  # 4 GB of zeros
    shutil.copytree("cases", "copy")

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)

    process = subprocess.run([*CRSWIN, *command.split()], capture_output=True, text=True, preexec_fn=cap)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert f"{huge.name} declares 30000 x 30000 x 30000 voxels" in process.stderr
    assert f"{bomb.name} holds far more data" in process.stderr


def test_a_command_leaves_alone_what_another_is_writing_in_its_folder(root, out):
    with staged(out / "upload.zip") as partial:
        partial.write_text("half")
        assert (
            CliRunner().invoke(app, ["evaluate", str(root / "3-copy"), str(root / "3"), "-o", str(out)]).exit_code == 0
        )
    assert (out / "upload.zip").read_text() == "half"
