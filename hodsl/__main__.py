"""`python -m hodsl`."""

import sys

from hodsl.cli import main

if __name__ == "__main__":
    sys.exit(main())
