import platform
import subprocess
import sys

import pytest

from acclimate.engine.kernels import reserve

# In a process of its own, where no earlier test has shaped the heap. It prints resident MiB after each line.
PROGRAM = """
import mmap, runpy, sys
import numpy as np

def report():
    print(int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 20)

reserve = runpy.run_path(sys.argv[1])["Reserve"]()
report()
reserve.grow_to(400 * 2**20)
report()
len([np.ones(40 * 2**20, np.uint8) for _ in range(5)])
report()
del reserve
report()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is kept")
def test_a_reserve_holds_only_what_was_used_and_only_while_it_lives():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, reserve.__file__], text=True)
    idle, *later = map(int, output.split())
    assert [resident - idle for resident in later] == pytest.approx([0, 200, 0], abs=40)
