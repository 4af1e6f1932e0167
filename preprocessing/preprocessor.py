"""nnU-Net's preprocessing with the same arrays in less time: an early crop, quick compression, and threads."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import blosc2
import numpy as np
from nnunetv2.paths import nnUNet_preprocessed, nnUNet_raw
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params, nnUNetDatasetBlosc2
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from numpy.typing import NDArray

from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.files import atomic_folder, read_json
from crswin_nnunet.preprocessing.cropping import nonzero_box
from crswin_nnunet.preprocessing.raw_cases import each_case
from crswin_nnunet.preprocessing.raw_datasets import CaseFiles, case_files

Case = tuple[NDArray[Any], NDArray[Any], dict[str, Any]]  # images, labels and properties


class CRSwinPreprocessor(DefaultPreprocessor):
    def run_case_npy(
        self, data: NDArray[Any], seg: NDArray[Any] | None, properties: dict[str, Any], plans_manager: Any, *rest: Any
    ) -> Case:
        """nnU-Net copies the whole image and fills its holes before it crops. Here it gets only what it would keep."""
        if seg is not None and seg.shape[1:] != data.shape[1:]:
            raise ValueError(f"Its images have the shape {data.shape[1:]}, and its labels {seg.shape[1:]}.")
        box, axes = nonzero_box(data), plans_manager.transpose_forward
        inside = data[:, *box], None if seg is None else seg[:, *box]
        images, labels, properties = super().run_case_npy(*inside, properties, plans_manager, *rest)
        properties["shape_before_cropping"] = tuple(data.shape[1 + axis] for axis in axes)
        properties["bbox_used_for_cropping"] = [[box[axis].start, box[axis].stop] for axis in axes]
        return images, labels, properties

    def run_case_save(
        self, stem: str, images: list[str], label: str, plans: Any, configuration: Any, dataset_json: Any
    ) -> None:
        data, seg, properties = self.run_case(images, label, plans, configuration, dataset_json)
        resampled = data.shape[1:] != properties["shape_after_cropping_and_before_resampling"]
        arrays = data.astype(np.float32, copy=False), seg.astype(np.int16, copy=False)
        patch = tuple(configuration.patch_size)
        (blocks, chunks), (seg_blocks, seg_chunks) = (comp_blosc2_params(a.shape, patch, a.itemsize) for a in arrays)
        # nnU-Net tries both filters on each case. Whole numbers repeat, and interpolated ones only in their high bytes.
        filters = [blosc2.Filter.SHUFFLE if resampled else blosc2.Filter.NOFILTER]
        layout = chunks, blocks, seg_chunks, seg_blocks
        try:
            nnUNetDatasetBlosc2.save_case(
                *arrays, properties, stem, *layout, 9, blosc2.Codec.LZ4, filters, [blosc2.Filter.NOFILTER]
            )
        except RuntimeError:  # which would pass for a fault of the case
            raise OSError(f"{stem}.b2nd could not be written. Check the free space and the quota there.") from None

    def run(
        self, dataset_name_or_id: int | str, configuration_name: str, plans_identifier: str, num_processes: int
    ) -> None:
        dataset = maybe_convert_to_dataset_name(dataset_name_or_id)
        folder = Path(nnUNet_preprocessed) / dataset
        plans, dataset_json = (read_json(folder / name) for name in (f"{plans_identifier}.json", DATASET_JSON))
        cases = case_files(Path(nnUNet_raw) / dataset, dataset_json)
        self.write(
            cases, folder, PlansManager(plans), configuration_name, dataset_json, num_processes, self.show_progress_bar
        )

    def write(
        self,
        cases: Mapping[str, CaseFiles],
        folder: Path,
        plans: PlansManager,
        configuration_name: str,
        dataset_json: dict[str, Any],
        workers: int | None = None,
        bar: bool = False,
    ) -> None:
        """Replace the configuration's data in ``folder``. Under its final name it is whole, or not there."""
        configuration = plans.get_configuration(configuration_name)
        with atomic_folder(target := folder / configuration.data_identifier) as partial:
            if target.exists():
                shutil.rmtree(target.rename(partial.with_name("old")))

            def save(name: str, images: list[str], label: str) -> None:
                self.run_case_save(str(partial / name), images, label, plans, configuration, dataset_json)

            each_case(save, cases, workers, bar)
