"""`python -m ipusim`."""

import sys

from ipusim._cli import main

if __name__ == "__main__":
    sys.exit(main())
