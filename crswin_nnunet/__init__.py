"""CR-Swin2-VT and BraTS tooling for an unmodified nnU-Net v2.

Every ``import torch`` in the environment imports this module, so it must stay free of dependencies.
"""

import pkgutil

# Python started in the checkout finds this folder first, and the installed sub-packages only through this line.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"
