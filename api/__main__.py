"""`python -m hookrl`."""

import sys

from hookrl._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
