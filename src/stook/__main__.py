"""`python -m stook`."""

from stook.cli import main

raise SystemExit(main())
