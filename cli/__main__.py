import sys

from roomlog.cli.main import main

sys.exit(main())
