"""A whole training step as the trainers take it: loss, VAT, backward pass and optimiser."""

from collections.abc import Callable, Sequence

import torch
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss
from timing import CHANNELS, CLASSES
from torch import nn

from crswin_nnunet.plans.presets import CR_SWIN2_VT_PAPER
from crswin_nnunet.trainers.gradients import ExecutionPath, GradientComputer, Objective
from crswin_nnunet.trainers.vat import Divergence


def training_step(
    network: nn.Module,
    batch: int,
    patch: Sequence[int],
    device: torch.device,
    vat: bool = False,
) -> Callable[[], torch.Tensor]:
    image = torch.randn(batch, CHANNELS, *patch, device=device)
    target = torch.rand(batch, CLASSES, *patch, device=device) > 0.9
    loss = DC_and_BCE_loss({}, {"batch_dice": False, "do_bg": True, "smooth": 1e-5, "ddp": False})
    objective = Objective(network.to(device), loss, Divergence(True, None))
    computer = GradientComputer(objective, ExecutionPath(torch.float32))
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)

    def step() -> torch.Tensor:
        network.train()
        optimizer.zero_grad()
        value, _ = computer.backward(image, target, CR_SWIN2_VT_PAPER.recipe.vat if vat else None, image.new_ones(()))
        optimizer.step()
        return value

    return step
