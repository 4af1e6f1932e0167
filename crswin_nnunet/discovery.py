"""Lets the stock nnU-Net commands find our trainers, planners and preprocessing by name.

nnU-Net searches only its own folders, through one function. PyTorch calls ``install`` at the end of every
``import torch`` (the ``torch.backends`` entry point), and we wrap that function: our names are answered from a table,
and all others pass through. Our classes are imported only when asked for.
"""

import functools
import importlib
import warnings
from typing import Any

_TRAINERS = "nnunetv2.training.nnUNetTrainer"
_PLANNERS = "nnunetv2.experiment_planning"
_NORMALISATIONS = "nnunetv2.preprocessing.normalization"

# class name: (the nnU-Net package that is searched for it, our module that defines it)
CLASSES = {
    "nnUNetTrainerBaseline": (_TRAINERS, "crswin_nnunet.trainers.baseline"),
    "nnUNetTrainerFast": (_TRAINERS, "crswin_nnunet.trainers.fast"),
    "nnUNetTrainerCRSwin2VT": (_TRAINERS, "crswin_nnunet.trainers.cr_swin2_vt"),
    "nnUNetTrainerCRSwin2VTPaper": (_TRAINERS, "crswin_nnunet.trainers.cr_swin2_vt"),
    "nnUNetTrainerDoubleAttentionDenseUNet": (_TRAINERS, "crswin_nnunet.trainers.dense_unet"),
    "nnUNetTrainerDoubleAttentionDenseUNetPaper": (_TRAINERS, "crswin_nnunet.trainers.dense_unet"),
    "CRSwin2VTPlanner": (_PLANNERS, "crswin_nnunet.plans.planners"),
    "CRSwin2VTPaperPlanner": (_PLANNERS, "crswin_nnunet.plans.planners"),
    "DoubleAttentionDenseUNetPlanner": (_PLANNERS, "crswin_nnunet.plans.planners"),
    "DoubleAttentionDenseUNetPaperPlanner": (_PLANNERS, "crswin_nnunet.plans.planners"),
    "CRSwinFingerprintExtractor": (_PLANNERS, "crswin_nnunet.preprocessing.fingerprint"),
    "CRSwinPreprocessor": ("nnunetv2.preprocessing", "crswin_nnunet.preprocessing.preprocessor"),
    "Percentile1To99Normalization": (_NORMALISATIONS, "crswin_nnunet.preprocessing.normalization"),
}


def install() -> None:
    """Wrap nnU-Net's class search. Never raises, because that would break ``import torch``."""
    try:
        _wrap_search()
    except Exception as error:
        warnings.warn(f"nnU-Net will not find crswin-nnunet ({error!r}). Run 'crswin doctor'.", stacklevel=1)


def _wrap_search() -> None:
    # This module of nnU-Net's imports neither torch nor NumPy, so there is no import cycle.
    finder: Any = importlib.import_module("nnunetv2.utilities.find_class_by_name")
    search = finder._recursive_find_python_class

    @functools.wraps(search)
    def search_ours_first(folder: str, class_name: str, current_module: str | None, *args: Any, **kwargs: Any) -> Any:
        if class_name in CLASSES and CLASSES[class_name][0] == current_module:
            return getattr(importlib.import_module(CLASSES[class_name][1]), class_name)
        return search(folder, class_name, current_module, *args, **kwargs)

    finder._recursive_find_python_class = search_ours_first
