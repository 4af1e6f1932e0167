"""Replacements for two of nnU-Net's losses, with the same values."""

import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from torch import Tensor, nn


class DistributedBatchDiceLoss(nn.Module):
    """Batch Dice over ranks whose batches differ in size.

    nnU-Net gathers one row per sample, and hangs unless all ranks have equally many. Here each rank's batch becomes
    one sample with another spatial axis, which leaves the sums unchanged.
    """

    def __init__(self, dice: MemoryEfficientSoftDiceLoss) -> None:
        super().__init__()
        self.dice = dice

    def forward(self, logits: Tensor, target: Tensor, loss_mask: Tensor | None = None) -> Tensor:
        tensors = (logits, target, loss_mask)
        return self.dice(*(None if tensor is None else tensor.transpose(0, 1)[None] for tensor in tensors))


class MaskedDiceCrossEntropyLoss(nn.Module):
    """``DC_and_CE_loss`` with an ignore label, which itself waits for the device to count the labelled voxels."""

    def __init__(self, loss: DC_and_CE_loss) -> None:
        super().__init__()
        self.dc = loss.dc
        self.weight_dice = loss.weight_dice
        self.ignore_label = loss.ignore_label

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        is_labelled = target != self.ignore_label
        total = F.cross_entropy(logits, target[:, 0].long(), ignore_index=self.ignore_label, reduction="sum")
        dice = self.dc(logits, target * is_labelled, loss_mask=is_labelled)
        return total / is_labelled.sum().clamp_min(1) + self.weight_dice * dice
