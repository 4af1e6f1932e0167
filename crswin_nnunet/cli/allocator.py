"""glibc hands each large tensor back, and pages it in again a layer later. That is a fifth of a pass on a CPU.

These are settings of the whole process, which a command may make and a library may not.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


def reuse_small_blocks() -> None:
    """Those under 32 MB, which hardly raises the peak."""
    _keep(_M_MMAP_THRESHOLD, 2**25)


def reuse_all_blocks() -> None:
    """Faster still on large patches, but in training it raises the peak by half."""
    _keep(_M_MMAP_MAX, 0)


def _keep(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
