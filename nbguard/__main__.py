import sys

from nbguard.cli import main

sys.exit(main())
