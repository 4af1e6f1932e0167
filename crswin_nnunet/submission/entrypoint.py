"""What runs inside a challenge container.

It counts on no network, home, account, shared memory or temporary folder, and writes only under the output folder.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Problem, describe_problems, find_cases
from crswin_nnunet.brats.filenames import folder_name
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.submission.challenges import Challenge, Contract, get_challenge

_CACHES = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "MPLCONFIGDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def _folders(contract: Contract, arguments: Sequence[str]) -> tuple[Path, Path]:
    parser = argparse.ArgumentParser(description="Segment the cases of a BraTS challenge.", allow_abbrev=False)
    if contract is Contract.MLCUBE:
        parser.add_argument("task", choices=["infer"])
        for unused in ("--checkpoint_path", "--parameters_file", "--weights"):
            parser.add_argument(unused, help="Ignored: the weights and settings are in the image.")
    parser.add_argument("--data_path", type=Path, required=contract is Contract.MLCUBE)
    parser.add_argument("--output_path", type=Path, required=contract is Contract.MLCUBE)
    given = parser.parse_args(arguments)
    if contract is Contract.DATA_FOLDER:  # The organisers' text names the first, and their template the second.
        data = given.data_path or Path("/data" if Path("/data").is_dir() else "/app/data")
        return data, given.output_path or data / "results"
    return given.data_path or Path("/input"), given.output_path or Path("/output")


def _mask_names(cases: Sequence[Case], data: Path, challenge: Challenge, algorithm: str) -> list[str]:
    if challenge.contract is Contract.DATA_FOLDER:
        if len(cases) > 1:
            raise CrswinError(f"{data} holds {len(cases)} cases, but {challenge.name} has one a run. Mount only one.")
        return [f"tumor_{algorithm}_class"]
    if challenge.contract is Contract.ONE_CASE:
        return [challenge.id_of(case.name) or case.name for case in cases]
    # The organisers go by a case's folder, whatever its files are called.
    folders = [next(iter(case.images.values())).parent for case in cases]
    own = {folder for folder, count in Counter(folders).items() if count == 1 and folder.parent == data}
    return [folder_name(folder) if folder in own else case.name for case, folder in zip(cases, folders, strict=True)]


def _become_owner_of(folder: Path) -> None:
    """Root is kept only where the organisers' output folder belongs to root, and nobody else may be able to write."""
    owner = next(path for path in (folder, *folder.parents) if path.exists()).stat()
    if os.geteuid() == 0 and owner.st_uid != 0:
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


@contextmanager
def _scratch_in(output: Path) -> Iterator[None]:
    """Libraries that want a home, a cache or a user's name get them, for as long as the run lasts."""
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=output, ignore_cleanup_errors=True) as scratch:
        os.environ.update(dict.fromkeys(_CACHES, scratch) | {"USER": "crswin"})
        tempfile.tempdir = scratch
        yield


def _segment(
    models: Sequence[Path], data: Path, output: Path, challenge: Challenge, quality: str, algorithm: str
) -> list[Problem]:
    from crswin_nnunet.inference import predict  # only now that there is a home

    found = find_cases(data)
    cases = [case for case in found.cases if case.images]
    if not cases:
        raise CrswinError(f"{data} holds no usable scans. Check what is mounted.\n{describe_problems(found.problems)}")
    names = _mask_names(cases, data, challenge, algorithm)
    predictions = predict(
        [replace(case, name=name) for case, name in zip(cases, names, strict=True)],
        list(models),
        output,
        quality=quality,
        postprocess=True,
        labels=challenge.convention.name,
        masks_only=True,
        overwrite=True,
    )
    if predictions.warnings:
        sys.stderr.write(f"Warning:\n{describe_problems(predictions.warnings)}\n")
    sys.stdout.write(f"Wrote {len(predictions.masks)} mask(s) to {output}\n")
    return found.problems + predictions.problems


def main(models: Sequence[Path], challenge: str, quality: str, algorithm: str) -> None:
    """Segment what the organisers have mounted. A bad case does not stop the rest, and makes the exit status 1."""
    chosen = get_challenge(challenge)
    data, output = (Path(os.path.abspath(folder)) for folder in _folders(chosen.contract, sys.argv[1:]))  # noqa: PTH100
    try:
        _become_owner_of(output)
        output.mkdir(parents=True, exist_ok=True)
        with _scratch_in(output):
            problems = _segment(models, data, output, chosen, quality, algorithm)
    except (CrswinError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    if problems:
        sys.exit(f"{len(problems)} case(s) have no mask:\n{describe_problems(problems)}")
