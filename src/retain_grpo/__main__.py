"""`python -m retain_grpo` is `retain-grpo`, for a checkout that is not installed."""

import sys

from retain_grpo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
