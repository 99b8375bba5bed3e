"""The duties of PID 1: start, signal and reap processes."""

import os
import sys

STAND_IN = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "standin.py"))
"""What torchrun is told to start in front of each worker's command."""
