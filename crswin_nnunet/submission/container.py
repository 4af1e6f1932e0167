"""Writes the folder from which a challenge's container is built."""

import io
import re
import sys
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from packaging.version import Version

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.protocols import Lesions
from crswin_nnunet.files import atomic_folder, require_new, write_text
from crswin_nnunet.inference import Model, Segmenter, export
from crswin_nnunet.submission.challenges import Challenge, Contract, get_challenge
from crswin_nnunet.submission.wheels import installed_versions, write_wheel

_IMAGE = re.compile(r"[a-z0-9][a-z0-9._:/-]*(:[A-Za-z0-9._-]+)?")
_MLCUBE_YAML = "mlcube.yaml"


@dataclass(frozen=True)
class Context:
    folder: Path
    challenge: Challenge
    image: str
    warnings: list[str]


def container(
    models: Sequence[Model],
    challenge: str,
    output: Path,
    *,
    image: str | None = None,
    quality: str = "fast",
    algorithm: str = "crswin",
) -> Context:
    """Write a build context to ``output``: pinned requirements, our wheel, the models' bundles and the entry point.

    ``image`` is the name that the image will have. ``algorithm`` goes into the file names of 2020.
    """
    chosen = get_challenge(challenge)
    image = image or f"crswin-brats-{chosen.name.lower()}:latest"
    _check_choices(output, image, algorithm)
    warnings = [warning for model in models for warning in _check_model(model, chosen)]
    Segmenter(models, quality)  # It refuses models that make no ensemble.
    versions = installed_versions()
    with atomic_folder(output.resolve()) as folder:
        bundles = [f"models/{number}" for number in range(1, len(models) + 1)]
        for model, bundle in zip(models, bundles, strict=True):
            export(model, folder / bundle)
        values = {"challenge": chosen, "image": image, "quality": quality, "algorithm": algorithm, "bundles": bundles}
        _write_texts(folder, chosen, values | {"wheel": write_wheel(folder).name, "versions": versions})
        for path in folder.rglob("*"):  # Docker keeps the modes, and the container may run as anybody.
            path.chmod(0o755 if path.is_dir() else 0o644)
    return Context(output, chosen, image, [*warnings, *_on_special_builds(versions)])


def _check_choices(output: Path, image: str, algorithm: str) -> None:
    require_new(output)
    if not _IMAGE.fullmatch(image):
        raise CrswinError(f"{image!r} cannot name an image. Give --image a lower-case name such as team/model:v1.")
    if not re.fullmatch("[A-Za-z0-9_-]+", algorithm):
        raise CrswinError(f"{algorithm!r} cannot be part of a file name. Give --algorithm letters, digits, - and _.")


def _check_model(model: Model, challenge: Challenge) -> Iterator[str]:
    """Refuse a model that would fail at the organisers', and name what would cost it points."""
    wanted = challenge.convention
    if model.convention is None:
        raise CrswinError(f"The labels of {model.folder} are those of no BraTS edition. Train on BraTS labels.")
    if absent := [sequence for sequence in model.sequences if sequence not in wanted.sequences]:
        raise CrswinError(
            f"{model.folder} needs {', '.join(absent)}, but the cases of {challenge.name} have only "
            f"{', '.join(wanted.sequences)}. Choose a model that was trained for it."
        )
    if surplus := model.convention.tissues.keys() - wanted.tissues.keys() - {"CC"}:  # A cyst can pass for necrosis.
        raise CrswinError(
            f"{model.folder} predicts {', '.join(sorted(surplus))}, for which {challenge.name} has no label. "
            "Choose a model that was trained for it."
        )
    if lacking := wanted.tissues.keys() - model.convention.tissues.keys():
        yield f"{model.folder} never predicts {', '.join(sorted(lacking))}, which {challenge.name} scores."
    if model.postprocessing.warning:
        yield model.postprocessing.warning
    tuned_for, protocol = model.postprocessing.settings.protocol, challenge.protocol
    if protocol and tuned_for != protocol.name and (tuned_for or protocol.lesions is not Lesions.NONE):
        state = f"was tuned for {tuned_for}" if tuned_for else "has no post-processing, so every speck will cost points"
        yield f"{model.folder} {state}. Run crswin tune with --protocol {protocol.name} first."


def _on_special_builds(versions: Mapping[str, Version]) -> Iterator[str]:
    if special := [f"{name} {version}" for name, version in versions.items() if version.local]:
        yield f"The image gets PyPI's builds in place of {', '.join(special)}. Check that they suit the GPU."


def _write_texts(folder: Path, challenge: Challenge, values: Mapping[str, object]) -> None:
    templates = Environment(
        loader=PackageLoader(__package__, ""), undefined=StrictUndefined, keep_trailing_newline=True, trim_blocks=True
    )
    templates.globals["python"] = f"{sys.version_info.major}.{sys.version_info.minor}"
    is_mlcube = challenge.contract is Contract.MLCUBE
    for name in ("Dockerfile", "requirements.txt", "entrypoint.py", "README.md", *([_MLCUBE_YAML] * is_mlcube)):
        write_text(folder / name, templates.get_template(f"{name}.jinja").render(values))
    if is_mlcube:
        _write_mlcube_tarball(folder)


def _write_mlcube_tarball(folder: Path) -> None:
    content = (folder / _MLCUBE_YAML).read_bytes()
    member = tarfile.TarInfo(_MLCUBE_YAML)  # Adding the file itself would store its owner's name.
    member.size = len(content)
    with tarfile.open(folder / "mlcube.tar.gz", "w:gz") as tarball:
        tarball.addfile(member, io.BytesIO(content))
