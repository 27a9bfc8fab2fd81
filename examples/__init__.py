"""Each example runs as `python examples/NAME.py` and as `python -m examples.NAME`."""

import sys
from pathlib import Path

# A script finds its neighbours by their bare names; this lets a module do the same.
sys.path.append(str(Path(__file__).parent))
