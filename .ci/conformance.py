"""Runs a conformance script as the tests run: Triton in its interpreter, with its kernels noted."""

import runpy
import sys

from tests.devices import set_up_triton

set_up_triton()
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
