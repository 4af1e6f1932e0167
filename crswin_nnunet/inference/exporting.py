"""Writes a model as a bundle that can be handed to others."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from crswin_nnunet import __version__
from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import atomic_folder, checksum, require_new, write_json, write_text
from crswin_nnunet.inference.bundles import MANIFEST, PLANS_JSON, Manifest, weights_name
from crswin_nnunet.inference.model import Model
from crswin_nnunet.inference.postprocessing_files import write_postprocessing
from crswin_nnunet.inference.public import public_dataset_json, public_plans
from crswin_nnunet.inference.weights import write_weights

MODEL_CARD = "README.md"


def export(model: Model | Path | str, target: Path | str) -> Path:
    """Write the folder ``target``, whole or not at all. It holds no case id, path or host name."""
    target = Path(target)
    require_new(target)
    if target.suffix in (".zip", ".tar", ".gz"):
        raise CrswinError(f"A bundle is a folder, and {target} looks like an archive. Leave out the ending.")
    model = model if isinstance(model, Model) else Model(model, device="cpu")
    parameters = sum(weight.numel() for weight in model.networks[0].parameters())  # which shows that the weights fit
    with atomic_folder(target.resolve()) as folder:
        write_json(folder / PLANS_JSON, public_plans(model.plans, model.configuration_name))
        write_json(folder / DATASET_JSON, public_dataset_json(model.dataset_json))
        for fold in model.folds:
            write_weights(model.weights(fold), folder / weights_name(fold))
        manifest = Manifest(
            crswin=__version__,
            trainer=model.trainer,
            configuration=model.configuration_name,
            mirror_axes=model.mirror_axes,
            checksums={path.name: checksum(path) for path in sorted(folder.iterdir())},
        )
        write_json(folder / MANIFEST, manifest.model_dump())
        # These two are outside the checksums: a bundle may be tuned again, and its card completed.
        write_postprocessing(folder, model.postprocessing.settings)
        write_text(folder / MODEL_CARD, _card(model, parameters))
    return target


def _card(model: Model, parameters: int) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,  # Markdown may hold HTML, and the names of labels and channels are the user's
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("model_card.md.jinja").render(model=model, size=parameters, version=__version__)
