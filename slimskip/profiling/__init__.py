"""See where a step's memory goes."""

from slimskip.profiling.records import Allocation as Allocation
from slimskip.profiling.report import LayerUsage as LayerUsage
from slimskip.profiling.report import Overlay as Overlay
from slimskip.profiling.report import Report as Report
from slimskip.profiling.report import load as load
from slimskip.profiling.session import profile as profile
