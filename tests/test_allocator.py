import platform
import subprocess
import sys

import pytest

SCRIPT = """
import resource
from crswin_nnunet.cli import allocator

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * ({megabytes} * 2**20) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

allocator.{setting}()
print(page_faults(), page_faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("setting", "megabytes", "reused"),
    [("reuse_small_blocks", 20, True), ("reuse_small_blocks", 40, False), ("reuse_all_blocks", 40, True)],
)
def test_freed_blocks_are_not_paged_in_again(setting, megabytes, reused):
    script = SCRIPT.format(setting=setting, megabytes=megabytes)
    first, second = map(int, subprocess.check_output([sys.executable, "-P", "-c", script]).split())
    assert (second < first / 10) == reused
