"""`python -m ext`: the same as the `ext` command."""

import sys

from ext.cli import main

sys.exit(main())
