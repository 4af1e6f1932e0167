"""CR-Swin2-VT (Peiris et al., arXiv:2209.07704): a U of transformers with a two-branch encoder."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from crswin_nnunet.networks.blocks import Block, CSWinAttention, SwinAttention
from crswin_nnunet.networks.cr_swin2_vt_settings import PRESETS, CRSwin2VTSettings
from crswin_nnunet.networks.detail import DetailEncoder, DetailHead
from crswin_nnunet.networks.head import FoldedHead
from crswin_nnunet.networks.settings import as_settings, preset_named
from crswin_nnunet.networks.tokens import PatchEmbedding, PatchExpanding, PatchMerging


def _blocks(attentions: list[nn.Module], settings: CRSwin2VTSettings, stage: int) -> nn.Sequential:
    """One block for each attention layer. Stochastic depth rises evenly from the first block to the bottleneck."""
    first, rise = sum(settings.depths[:stage]), settings.drop_path / max(1, sum(settings.depths) - 1)
    width = settings.widths[stage]
    return nn.Sequential(*(Block(a, width, settings.mlp_ratio, rise * i) for i, a in enumerate(attentions, first)))


def _swin_blocks(settings: CRSwin2VTSettings, stage: int) -> nn.Sequential:
    width, heads, depth = settings.widths[stage], settings.swin_heads[stage], settings.depths[stage]
    return _blocks([SwinAttention(width, heads, settings.window, i % 2 == 1) for i in range(depth)], settings, stage)


def _cswin_blocks(settings: CRSwin2VTSettings, stage: int) -> nn.Sequential:
    width, heads, depth = settings.widths[stage], settings.cswin_heads[stage], settings.depths[stage]
    return _blocks([CSWinAttention(width, heads, settings.stripe_widths[stage]) for _ in range(depth)], settings, stage)


class EncoderStage(nn.Module):
    """Swin and CSWin blocks on the same input, fused by Eq. 6."""

    def __init__(self, settings: CRSwin2VTSettings, stage: int) -> None:
        super().__init__()
        self.alpha = settings.fusion_alpha
        self.merging = PatchMerging(settings.widths[stage - 1], settings.merging) if stage else nn.Identity()
        self.swin = _swin_blocks(settings, stage)
        self.cswin = _cswin_blocks(settings, stage)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.merging(tokens)
        return torch.lerp(self.cswin(tokens), self.swin(tokens), self.alpha)


class DecoderStage(nn.Module):
    def __init__(self, settings: CRSwin2VTSettings, stage: int) -> None:
        super().__init__()
        self.expanding = PatchExpanding(settings.widths[stage], settings.merging)
        self.swin = _swin_blocks(settings, stage)

    def forward(self, tokens: Tensor, skip: Tensor) -> Tensor:
        return self.swin(self.expanding(tokens, skip))


class CRSwin2VT(nn.Module):
    """Maps (batch, channels, depth, height, width) of any size to float32 logits of that size.

    The arguments are those that nnU-Net passes when it builds a network from plans. There is one output only, so
    ``deep_supervision`` has no effect.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        settings: CRSwin2VTSettings | Mapping[str, Any],
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.settings = settings = as_settings(CRSwin2VTSettings, settings)
        stages = range(len(settings.depths))
        detail, strides = settings.detail_widths, settings.detail_strides
        self.detail = DetailEncoder(input_channels, detail, strides[0]) if detail else None
        embedded = (detail[1], strides[1]) if detail else (input_channels, settings.token_size)
        self.embedding = PatchEmbedding(embedded[0], settings.width, embedded[1])
        self.encoder = nn.ModuleList(EncoderStage(settings, stage) for stage in stages)
        self.decoder = nn.ModuleList(DecoderStage(settings, stage) for stage in reversed(stages[:-1]))
        self.head = (
            DetailHead(settings.width, num_classes, detail, strides)
            if detail
            else FoldedHead(settings.width, num_classes, settings.token_size)
        )
        for part in (self.encoder, self.decoder) if detail else (self,):
            part.apply(_initialise)
        nn.init.constant_(self.head.seg_layers.bias, settings.output_bias)

    @classmethod
    def from_preset(cls, name: str, *, input_channels: int, num_classes: int, patch_size: Sequence[int]) -> Self:
        """The ``default``, ``slim`` or ``paper`` network, fitted to an isotropic patch."""
        return cls(input_channels, num_classes, preset_named(PRESETS, name).fitted(patch_size))

    def forward(self, image: Tensor) -> Tensor:
        details = self.detail(image) if self.detail else ()
        tokens, skips = self.embedding(details[-1] if details else image), []
        for stage in self.encoder:
            tokens = stage(tokens)
            skips.append(tokens)
        for stage, skip in zip(self.decoder, reversed(skips[:-1]), strict=True):
            tokens = stage(tokens, skip)
        depth, height, width = image.shape[2:]
        return self.head(tokens, *details)[..., :depth, :height, :width]


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
