"""Selects the fastest execution path whose loss and gradients agree with eager float32 on one batch."""

import functools
import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor
from torch._utils import _unflatten_dense_tensors
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_map

from crswin_nnunet.devices import autotune_convolutions, is_distributed
from crswin_nnunet.plans.settings import VATSettings
from crswin_nnunet.trainers.gradients import ExecutionPath, GradientComputer, Objective, Target, restore_random_state

Result = TypeVar("Result")
_FLOAT16_LOSS_SCALE = 1024.0  # keeps gradients above float16's smallest number and below its largest
_MAX_MESSAGE_LENGTH = 300
_COARSE_EDGE = 6
_NOISE_DEVIATION = 0.3


class Deviation(NamedTuple):
    """Errors against the reference.

    Attributes:
        loss: The absolute error of the loss.
        gradient: The relative L2 error of all gradients as one vector.
        matrices: The relative L2 error of the gradient of each parameter with several axes. Attention's gradients
            are too small to show in ``gradient``, but the optimiser normalises them. Vectors are left out, because
            the gradient of a bias before a norm is rounding noise.
    """

    loss: float
    gradient: float
    matrices: Any

    def __str__(self) -> str:
        return f"{self.loss:.1e} in the loss and {self.gradient:.1%} in the gradients"


# Half precision alone moves gradients by up to a third. Unrelated gradients differ by 100% or more.
_PRECISION_TOLERANCE = Deviation(loss=0.1, gradient=0.6, matrices=math.inf)
# A compiled or captured pass may be off by twice as much as the eager one in its precision, plus this.
_PATH_TOLERANCE = Deviation(loss=0.01, gradient=0.02, matrices=0.3)
_NO_DEVIATION = Deviation(0, 0, 0)
_NEGLIGIBLE_FRACTION = 1e-7  # of the norm of all gradients

_Outputs = list[tuple[Tensor, Tensor]]  # the loss and the flat gradient of each kind of step


@dataclass(frozen=True)
class CheckResult:
    """The selected path, its deviation from the reference, and one sentence for each path that was rejected."""

    path: ExecutionPath
    reference: ExecutionPath
    deviation: Deviation
    failures: list[str]

    def __str__(self) -> str:
        if self.path == self.reference:
            return str(self.path)
        return f"{self.path}, which differs from {self.reference} by {self.deviation}"


def list_paths(dtype: torch.dtype, can_compile: bool, can_capture: bool) -> list[ExecutionPath]:
    """Return the paths to try before plain eager execution, fastest first."""
    options = [(True, True), (False, True), (True, False)]
    return [
        ExecutionPath(dtype, compiled, graphed)
        for compiled, graphed in options
        if (can_compile or not compiled) and (can_capture or not graphed)
    ]


def generate_batch(
    shape: Sequence[int], labels: LabelManager, supervision_scales: Sequence[Any] | None = None
) -> tuple[Tensor, Target]:
    """Return noisy smooth images of ``shape``, and a target in the loader's format that follows their channel 0.

    No case is read, so the check reveals nothing about a private site's data.
    """
    generator = torch.Generator().manual_seed(0)
    patch_size = list(shape[2:])
    coarse = torch.randn(*shape[:2], *[_COARSE_EDGE] * len(patch_size), generator=generator)
    smooth = F.interpolate(coarse, patch_size, mode="bilinear" if len(patch_size) == 2 else "trilinear")
    segmentations = torch.bucketize(smooth[:, :1].contiguous(), torch.linspace(0.2, 1, len(labels.all_labels) - 1))
    transform = nnUNetTrainer.get_validation_transforms(
        supervision_scales,
        regions=labels.foreground_regions if labels.has_regions else None,
        ignore_label=labels.ignore_label,
    )
    targets = [transform(segmentation=sample)["segmentation"] for sample in segmentations.short()]
    image = smooth + _NOISE_DEVIATION * torch.randn(smooth.shape, generator=generator)
    return image, tree_map(lambda *tensors: torch.stack(tensors), *targets)


class SelfCheck:
    """Compares execution paths on one batch. It leaves the weights, buffers and random state unchanged.

    Args:
        objective: The network and its loss functions.
        image: A batch, on any device.
        target: Its target.
        step_kinds: The VAT settings of each kind of step that training takes, with None for a plain step.
    """

    def __init__(
        self, objective: Objective, image: Tensor, target: Target, step_kinds: Sequence[VATSettings | None]
    ) -> None:
        self._objective = objective
        device = next(objective.network.parameters()).device
        self._image, self._target = tree_map(lambda tensor: tensor.to(device), (image, target))
        self._step_kinds = step_kinds
        self._parameters = {name: value for name, value in objective.network.named_parameters() if value.requires_grad}
        self._failures: list[str] = []

    def select_path(self, dtype: torch.dtype, paths: Sequence[ExecutionPath]) -> tuple[GradientComputer, CheckResult]:
        """Return the first of ``paths`` that passes, else eager execution in ``dtype``, else eager float32."""
        network = self._objective.network
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        network.train()
        try:
            with restore_random_state(self._image):
                return self._compare_paths(ExecutionPath(dtype), paths)
        finally:
            network.zero_grad(set_to_none=True)
            for buffer, original in buffers:
                buffer.copy_(original)

    def _compare_paths(
        self, eager: ExecutionPath, paths: Sequence[ExecutionPath]
    ) -> tuple[GradientComputer, CheckResult]:
        reference, expected = self._compute_reference(eager)
        noise = _NO_DEVIATION
        if any(isinstance(layer, _DropoutNd) and layer.p for layer in self._objective.network.modules()):
            # One seed gives different dropout masks in different precisions.
            noise = self._measure_deviation(self._run_steps(self._build_computer(reference), seed=1), expected)
        selected = (self._build_computer(reference), _NO_DEVIATION)
        if eager != reference:
            passed = self._try_path(eager, expected, _widen_tolerance(_PRECISION_TOLERANCE, noise))
            selected = passed or selected
            paths = paths if passed else []
        tolerance = _widen_tolerance(_PATH_TOLERANCE, noise, selected[1])
        attempts = (self._try_path(path, expected, tolerance) for path in paths)
        computer, deviation = next(filter(None, attempts), selected)
        return computer, CheckResult(computer.path, reference, deviation, self._failures)

    def _compute_reference(self, eager: ExecutionPath) -> tuple[ExecutionPath, _Outputs]:
        reference = ExecutionPath(torch.float32)
        # If only one rank ran out of memory in float32, the others would wait for it inside the pass.
        if eager != reference and not self._objective.has_collectives:
            with autotune_convolutions(False):  # float32 runs only once
                outputs = self._run_on_all_ranks(reference, lambda: self._run_steps(self._build_computer(reference)))
            if outputs:
                return reference, outputs
        return eager, self._run_steps(self._build_computer(eager))  # plans for half precision may not fit in float32

    def _try_path(
        self, path: ExecutionPath, expected: _Outputs, tolerance: Deviation
    ) -> tuple[GradientComputer, Deviation] | None:
        def check_path() -> tuple[GradientComputer, Deviation]:
            computer = self._build_computer(path)
            if path.graphed:  # Capturing on another batch shows that a replay reads its inputs.
                self._run_steps(computer, flipped=True)
            deviation = self._measure_deviation(self._run_steps(computer), expected)
            self._check_deviation(deviation, tolerance)
            return computer, deviation

        return self._run_on_all_ranks(path, check_path)

    def _run_on_all_ranks(self, path: ExecutionPath, function: Callable[[], Result]) -> Result | None:
        """Return the result of ``function``, or None if it fails on any rank."""
        result = None
        try:
            result = function()
        except Exception as error:  # Compilers and drivers raise many types.
            cause = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
            self._failures.append(f"Rejected {path}. {type(error).__name__}: {cause}")
        if is_distributed():
            success = torch.tensor(int(result is not None), device=self._image.device)
            dist.all_reduce(success, dist.ReduceOp.MIN)
            result = result if success else None
        if result is None:  # The failed path's graphs and activations must not take the next one's memory.
            gc.collect()
            torch.cuda.empty_cache()
        return result

    def _build_computer(self, path: ExecutionPath) -> GradientComputer:
        return GradientComputer(self._objective, path)

    def _run_steps(self, computer: GradientComputer, seed: int = 0, flipped: bool = False) -> _Outputs:
        batch = (self._image, self._target)
        image, target = tree_map(lambda tensor: tensor.flip(-1), batch) if flipped else batch
        loss_scale = image.new_full((), _FLOAT16_LOSS_SCALE if computer.path.dtype == torch.float16 else 1)
        outputs = []
        for vat in self._step_kinds:
            torch.manual_seed(seed)
            loss, flat_gradient = computer.backward(image, target, vat, loss_scale)
            outputs.append((loss, flat_gradient / loss_scale))
        return outputs

    def _measure_deviation(self, actual: _Outputs, expected: _Outputs) -> Deviation:
        """Return the largest errors over the kinds of step. NaN counts as infinite."""
        errors = []
        for (loss, gradient), (exact_loss, exact_gradient) in zip(actual, expected, strict=True):
            norms = self._compute_norms(exact_gradient)
            relative = self._compute_norms(gradient - exact_gradient) / norms.clamp_min(_NEGLIGIBLE_FRACTION * norms[0])
            errors.append(torch.cat([(loss - exact_loss).abs()[None], relative]))
        largest = torch.stack(errors).nan_to_num(math.inf, math.inf).amax(0).cpu().numpy()
        return Deviation(float(largest[0]), float(largest[1]), largest[2:])

    def _compute_norms(self, flat_gradient: Tensor) -> Tensor:
        """Return the norm of the whole vector, and then that of each matrix."""
        parts = _unflatten_dense_tensors(flat_gradient, list(self._parameters.values()))
        return torch.stack([flat_gradient.norm(), *(part.norm() for part in parts if part.ndim > 1)])

    def _check_deviation(self, deviation: Deviation, tolerance: Deviation) -> None:
        if deviation.loss > tolerance.loss or deviation.gradient > tolerance.gradient:
            raise ArithmeticError(f"its error is {deviation}, and the limit is {tolerance}")
        names = [name for name, parameter in self._parameters.items() if parameter.ndim > 1]
        for index in np.flatnonzero(deviation.matrices > tolerance.matrices):
            raise ArithmeticError(f"its error is {deviation.matrices[index]:.0%} in the gradient of {names[index]}")


def _widen_tolerance(tolerance: Deviation, *deviations: Deviation) -> Deviation:
    """Add twice the largest of ``deviations`` to each limit."""
    fields = zip(tolerance, *deviations, strict=True)
    return Deviation(*(limit + 2 * functools.reduce(np.maximum, errors) for limit, *errors in fields))
