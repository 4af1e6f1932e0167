"""The gradient of Dice + cross-entropy + lambda VAT (Eq. 10), one pass through the network at a time.

Each pass is differentiated before the next one starts, so VAT needs no more memory than a plain step. A pass is also
the unit that is captured as a CUDA graph. Nothing here makes the host wait for the device.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.utils._pytree import tree_map

from crswin_nnunet.cuda_graphs import GraphedFunction
from crswin_nnunet.devices import autocast
from crswin_nnunet.networks.kernels import full_precision
from crswin_nnunet.plans.settings import VATSettings
from crswin_nnunet.trainers.vat import Divergence, perturbation

Target = Tensor | list[Tensor]  # a list under deep supervision
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class ExecutionPath:
    """How the passes are run. All paths compute the same function."""

    dtype: torch.dtype
    compiled: bool = False
    graphed: bool = False

    def __str__(self) -> str:
        mode = ("compiled" if self.compiled else "eager") + (" with CUDA graphs" if self.graphed else "")
        return f"{mode} in {str(self.dtype).removeprefix('torch.')}"


@dataclass(frozen=True)
class Objective:
    """A network and its loss functions.

    Attributes:
        network: Maps images to logits, or to a list of them.
        segmentation_loss: Maps logits and a target to a scalar.
        divergence: VAT's divergence, or None if no step has a VAT term.
        has_collectives: Whether a pass communicates with other ranks, which splits the compiled graph.
    """

    network: nn.Module
    segmentation_loss: Callable[[Any, Any], Tensor]
    divergence: Divergence | None = None
    has_collectives: bool = False

    def compute_loss(self, image: Tensor, target: Target, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Return the segmentation loss, and the logits if VAT needs them. This is the graph that is compiled."""
        with autocast(image.device, dtype):
            logits = self.network(image)
        logits = tree_map(full_precision, logits)
        return self.segmentation_loss(logits, target), logits if self.divergence else None


@dataclass(frozen=True)
class _PassOptions:
    use_divergence: bool = False  # differentiate VAT's divergence instead of the segmentation loss
    return_parameter_gradient: bool = True
    return_image_gradient: bool = False
    return_logits: bool = False


class _PassResult(NamedTuple):
    """The fields that ``_PassOptions`` did not request are None."""

    loss: Tensor
    parameter_gradient: Any
    image_gradient: Any
    logits: Any


class _Pass:
    """One forward and backward pass, with no effect on any ``.grad``."""

    def __init__(self, objective: Objective, parameters: list[nn.Parameter], path: ExecutionPath) -> None:
        self._objective = objective
        self._parameters = parameters
        self._dtype = path.dtype
        self._compiled = _compile_loss(objective) if path.compiled else None
        self._compiled_shape: torch.Size | None = None

    def __call__(
        self, image: Tensor, target: Any, reference: Tensor | None, scale: Tensor, options: _PassOptions
    ) -> _PassResult:
        image = image.detach().requires_grad_(options.return_image_gradient)
        loss, logits = self._select_function(image)(image, target, self._dtype)
        if options.use_divergence and self._objective.divergence:
            loss = self._objective.divergence(logits, target, reference)
        parameters = self._parameters if options.return_parameter_gradient else []
        leaves = [*parameters, image] if options.return_image_gradient else parameters
        gradients = torch.autograd.grad(loss, leaves, scale.to(loss.dtype), materialize_grads=True)
        return _PassResult(
            loss.detach(),
            torch.cat([gradient.reshape(-1) for gradient in gradients[: len(parameters)]]) if parameters else None,
            gradients[-1] if options.return_image_gradient else None,
            logits.detach() if options.return_logits else None,
        )

    def _select_function(self, image: Tensor) -> Callable[..., Any]:
        """Only the first shape is compiled. A federation tries many batch sizes, and each would take minutes."""
        self._compiled_shape = self._compiled_shape or image.shape
        return (
            self._compiled if self._compiled and image.shape == self._compiled_shape else self._objective.compute_loss
        )


class GradientComputer:
    """Computes the gradients of an ``Objective`` on one ``ExecutionPath``."""

    def __init__(self, objective: Objective, path: ExecutionPath) -> None:
        self.path = path
        network = objective.network
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._run_pass: Callable[..., _PassResult] = _Pass(objective, self._parameters, path)
        if path.graphed:
            self._run_pass = GraphedFunction(self._run_pass, [*network.parameters(), *network.buffers()])

    def backward(
        self, image: Tensor, target: Target, vat: VATSettings | None, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Replace the parameters' gradients with those of the loss times ``loss_scale``.

        Returns:
            The loss, and all gradients as one vector, of which each parameter's ``.grad`` is a view.
        """
        if vat is None:
            loss, flat_gradient, _, _ = self._run_pass(image, target, None, loss_scale, _PassOptions())
        else:
            loss, flat_gradient = self._run_vat_passes(image, target, vat, loss_scale)
        gradients = _unflatten_dense_tensors(flat_gradient, self._parameters)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return loss, flat_gradient

    def _run_vat_passes(
        self, image: Tensor, target: Target, vat: VATSettings, loss_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        # For Eq. 9 the clean backward pass also gives the direction in which the loss rises, which saves a third pass.
        targets_labels = vat.target == "labels"
        with restore_random_state(image):  # so that every pass drops the same paths
            options = _PassOptions(return_image_gradient=targets_labels, return_logits=not targets_labels)
            clean = self._run_pass(image, target, None, loss_scale, options)
        direction = clean.image_gradient
        if not targets_labels:
            direction = self._estimate_direction(image, target, clean.logits, vat.radius, loss_scale)
        adversarial_image = image + perturbation(direction, image, vat.radius)
        options = _PassOptions(use_divergence=True)
        adversarial = self._run_pass(adversarial_image, target, clean.logits, vat.weight * loss_scale, options)
        return clean.loss + vat.weight * adversarial.loss, clean.parameter_gradient + adversarial.parameter_gradient

    def _estimate_direction(
        self, image: Tensor, target: Target, reference: Tensor, radius: float, loss_scale: Tensor
    ) -> Tensor:
        """Run Miyato's power iteration. The probe has the full radius, because 1e-6 would vanish in half precision."""
        with restore_random_state(image):
            probe = image + perturbation(torch.randn_like(image), image, radius)
        with restore_random_state(image):
            options = _PassOptions(use_divergence=True, return_parameter_gradient=False, return_image_gradient=True)
            return self._run_pass(probe, target, reference, loss_scale, options).image_gradient


def restore_random_state(image: Tensor) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([image.device] if image.is_cuda else [])


def _compile_loss(objective: Objective) -> Callable[..., Any]:
    _enable_persistent_cache()
    # fallback_random keeps PyTorch's own generator, so that all graphs and the eager reference drop the same paths.
    options: dict[str, Any] = {"fallback_random": True}
    return torch.compile(
        objective.compute_loss, fullgraph=not objective.has_collectives, dynamic=False, options=options
    )


def _enable_persistent_cache() -> None:
    """Move Inductor's cache out of the temporary directory, which a reboot clears, unless its variable is set."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # PyTorch writes its default into the variable on first use.
    if os.environ.get(_CACHE_VARIABLE, default_cache_dir()) == default_cache_dir():
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "crswin" / "inductor"
        with contextlib.suppress(OSError):  # a read-only home directory keeps the default
            directory.mkdir(parents=True, exist_ok=True)
            os.environ[_CACHE_VARIABLE] = str(directory)
