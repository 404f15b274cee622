"""Run a script, or a module after -m, with a simulated GPU."""

import runpy
import sys
from pathlib import Path

from tests.ptx.device import install
from tests.ptx.driver import MODELS

if len(sys.argv) < 3:
    sys.exit(f"usage: python -m tests.ptx {'|'.join(MODELS)} (script.py | -m module) [arguments]")
install(sys.argv[1])
if sys.argv[2] == "-m":
    del sys.argv[:3]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[:2]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
