"""What defines a CR-Swin2-VT, its presets, and the rule that fits one to a patch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from crswin_nnunet.networks.windows import Shape

_PER_STAGE = ("depths", "swin_heads", "cswin_heads", "stripe_widths")


@dataclass(frozen=True)
class CRSwin2VTSettings:
    """The architecture. The values here are the paper's. Per-stage tuples end with the bottleneck."""

    token_size: Shape = (4, 4, 4)
    width: int = 48
    depths: tuple[int, ...] = (2, 2, 2, 1)
    swin_heads: tuple[int, ...] = (3, 6, 12, 24)
    cswin_heads: tuple[int, ...] = (2, 4, 8, 16)
    stripe_widths: tuple[int, ...] = (1, 2, 2, 0)  # 0 is the whole slice
    window: Shape = (7, 7, 7)
    merging: Shape = (1, 2, 2)
    mlp_ratio: int = 4
    fusion_alpha: float = 0.5
    drop_path: float = 0.2
    output_bias: float = 0.0
    detail_widths: tuple[int, ...] = ()  # of the convolutions at full and half resolution, if there are to be any

    def __post_init__(self) -> None:
        if len({len(getattr(self, name)) for name in _PER_STAGE}) != 1 or not self.depths:
            raise ValueError(f"{', '.join(_PER_STAGE)} each need one value a stage")
        sizes = (*self.token_size, *self.window, *self.merging, *self.depths, *self.swin_heads, *self.cswin_heads)
        if min(self.width, self.mlp_ratio, *sizes) < 1 or min(self.stripe_widths) < 0:
            raise ValueError("sizes, depths and head counts must be at least 1, and stripe_widths at least 0")
        for width, swin, cswin in zip(self.widths, self.swin_heads, self.cswin_heads, strict=True):
            if width % swin or width % cswin or cswin % 2:
                raise ValueError(f"width {width} needs head counts that divide it, cswin's even; got {swin}, {cswin}")
        if len(self.detail_widths) not in (0, 2) or min(self.detail_widths, default=1) < 1:
            raise ValueError("detail_widths must be empty, or two widths of at least 1")
        if not (0 < self.fusion_alpha < 1 and 0 <= self.drop_path < 1):
            raise ValueError("fusion_alpha must lie in (0, 1) and drop_path in [0, 1)")

    @property
    def dimensions(self) -> int:
        return len(self.token_size)

    @property
    def widths(self) -> list[int]:
        return [self.width * 2**stage for stage in range(len(self.depths))]

    @property
    def detail_strides(self) -> tuple[Shape, Shape]:
        """From voxels to the half resolution, and from there to tokens. An axis with short tokens waits."""
        z, y, x = (2 if edge % 4 == 0 else 1 for edge in self.token_size)
        return (z, y, x), _divide(self.token_size, (z, y, x))

    def grids(self, patch_size: Sequence[int]) -> list[Shape]:
        """The token grid of each stage."""
        grids = [_divide(patch_size, self.token_size)]
        while len(grids) < len(self.depths):
            grids.append(_divide(grids[-1], self.merging))
        return grids

    def fitted(self, patch_size: Sequence[int], spacing: Sequence[float] = (1, 1, 1)) -> "CRSwin2VTSettings":
        """Shrink tokens, stages and windows where the patch is too small or too coarse for them."""
        if len(patch_size) != 3:
            raise ValueError(f"CR-Swin2-VT is a 3D network, but the patch size is {list(patch_size)}")
        coarseness = [step / min(spacing) for step in spacing]
        z, y, x = (_token_edge(*axis) for axis in zip(self.token_size, patch_size, coarseness, strict=True))
        grids = replace(self, token_size=(z, y, x)).grids(patch_size)
        # A stage is worth having while its slices are at least two tokens across.
        stages = max(1, sum(min(grid[1:]) >= 2 for grid in grids))
        d, h, w = map(min, self.window, grids[0])
        per_stage = {name: getattr(self, name)[:stages] for name in _PER_STAGE}
        return replace(self, token_size=(z, y, x), window=(d, h, w), **per_stage)


def _divide(sizes: Sequence[int], factors: Shape) -> Shape:
    d, h, w = (math.ceil(size / factor) for size, factor in zip(sizes, factors, strict=True))
    return d, h, w


def _token_edge(edge: int, patch_edge: int, coarseness: float) -> int:
    """Halve the edge until a token is about as long in mm as along the finest axis, and eight fit into the patch."""
    longest = edge * math.sqrt(2)
    while edge > 1 and (edge * coarseness > longest or 8 * edge > patch_edge):
        edge //= 2
    return edge


_DEFAULT = CRSwin2VTSettings(
    window=(4, 4, 4), merging=(2, 2, 2), drop_path=0.0, output_bias=-3.0, detail_widths=(16, 32)
)
PRESETS = {
    "paper": CRSwin2VTSettings(),
    "default": _DEFAULT,
    # What the default planner takes for a short run.
    "slim": replace(
        _DEFAULT,
        width=32,
        depths=(1, 1, 1),
        swin_heads=(2, 4, 8),
        cswin_heads=(2, 4, 8),
        stripe_widths=(1, 2, 2),
        mlp_ratio=2,
    ),
}
