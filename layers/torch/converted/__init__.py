"""The names by which pickles find a converted module. `slimskip.conversion` does the work."""

from slimskip.conversion.torch.classes import planned as planned
from slimskip.conversion.torch.classes import rebuild as rebuild
