"""`python -m mslite_train` is the `mslite-train` command."""

import sys

from mslite_train.cli import main

sys.exit(main())
