"""Makes the passes apply to small inputs. `python -m tests.rates SCRIPT ...` runs a script under each set of rates."""

import contextlib
import runpy
import sys
from unittest import mock

from hodsl.backends.numba import products
from hodsl.planner import costs
from hodsl.runtime.program import program

# Under the first, a linear map goes to where there are fewer rows, however few.
# Under the second every added step is a gain, so it goes before each broadcast and sum.
FORCED = {
    "fewest rows": {"open_from": 0, "step": 1e-6, "table": 0, "linear": 1e6},
    "most steps": {"open_from": 0, "step": -1e15},
}


@contextlib.contextmanager
def forced(name="fewest rows"):
    """It holds for the layers that are compiled and called within it."""
    rates = {key: rates._replace(**FORCED[name]) for key, rates in costs.RATES.items()}
    with mock.patch.dict(costs.RATES, rates), mock.patch.object(products, "_LEAST_WORK", 1):
        program.cache_clear()
        try:
            yield
        finally:
            program.cache_clear()


def main():
    del sys.argv[0]
    failed = False
    for name in FORCED:
        print(f"rates: {name}")
        try:
            with forced(name):
                runpy.run_path(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            failed |= bool(end.code)
    return failed


if __name__ == "__main__":
    sys.exit(main())
