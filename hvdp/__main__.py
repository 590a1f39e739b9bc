import sys

from hvdp.cli import main

sys.exit(main())
