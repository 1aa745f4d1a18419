import sys

from replique.cli import main

sys.exit(main())
