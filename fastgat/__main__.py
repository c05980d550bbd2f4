"""`python -m fastgat` is the `fastgat` command."""

import sys

from fastgat.cli import main

if __name__ == "__main__":
    sys.exit(main())
