import sys

from mamba_scan.cli import main

sys.exit(main())
