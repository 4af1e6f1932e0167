"""The networks. They need only torch and einops."""

from crswin_nnunet.networks.cr_swin2_vt import CRSwin2VT
from crswin_nnunet.networks.cr_swin2_vt_settings import CRSwin2VTSettings
from crswin_nnunet.networks.dense_unet import DoubleAttentionDenseUNet
from crswin_nnunet.networks.dense_unet_settings import DenseUNetSettings

__all__ = ["CRSwin2VT", "CRSwin2VTSettings", "DenseUNetSettings", "DoubleAttentionDenseUNet"]
