"""What a network is planned for when no site may describe its scans."""

from crswin_nnunet.federated.messages import Description, Refusal
from crswin_nnunet.federated.privacy.settings import PrivacySettings
from crswin_nnunet.federated.settings import Fingerprint

_BRAIN_MM = (140, 170, 136)  # about the box round a brain in BraTS's atlas space
_BRAIN_SHARE = 0.36  # of a BraTS volume lies in that box


def public_fingerprint(privacy: PrivacySettings, description: Description) -> Fingerprint:
    """Stands in for a site's own, and is made without looking at a scan."""
    if any(name.casefold() == "ct" for name in description.channel_names.values()):
        raise Refusal("CT is normalised by statistics of the data, so with DP it needs public plans")
    spacing = [privacy.public_spacing] * 3
    unread = {"mean": 0, "std": 1, "percentile_00_5": 0, "median": 0, "percentile_99_5": 0}
    return Fingerprint.model_validate(
        {
            "spacing": spacing,
            "fine_spacing": spacing,
            "shape": privacy.public_shape or [max(1, round(length / privacy.public_spacing)) for length in _BRAIN_MM],
            "relative_size": _BRAIN_SHARE,
            "intensities": [unread] * len(description.channel_names),
        }
    )
