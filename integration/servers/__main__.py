"""`python -m integration.servers [--everything]` installs the server programs that are missing."""

import sys

from integration.servers.programs import install

install(everything="--everything" in sys.argv)
