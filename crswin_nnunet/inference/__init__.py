"""Trained models and prediction: see docs/predict.md.

The names load on first use, so that post-processing and the checks of plans are there without PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crswin_nnunet.inference.exporting import export
    from crswin_nnunet.inference.folders import Predictions, predict
    from crswin_nnunet.inference.model import Model
    from crswin_nnunet.inference.probabilities import Probabilities, read_probabilities
    from crswin_nnunet.inference.segmenter import Segmentation, Segmenter

__all__ = [
    "Model",
    "Predictions",
    "Probabilities",
    "Segmentation",
    "Segmenter",
    "export",
    "predict",
    "read_probabilities",
]
_MODULES = {
    "Model": "model",
    "Predictions": "folders",
    "Probabilities": "probabilities",
    "Segmentation": "segmenter",
    "Segmenter": "segmenter",
    "export": "exporting",
    "predict": "folders",
    "read_probabilities": "probabilities",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
