"""The process of one part: `python -m benchmarks.gpu.worker module:function [argument ...]`."""

import importlib
import sys
import warnings

from slimskip import SlimskipWarning

if __name__ == "__main__":
    # A fallback must not pass for a kernel or a plan. A poor saving shows in the figures.
    warnings.simplefilter("error", SlimskipWarning)
    warnings.filterwarnings("ignore", "Recomputing saves less", SlimskipWarning)
    module, function = sys.argv[1].split(":")
    getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(*sys.argv[2:])
