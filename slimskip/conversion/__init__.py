"""Making an existing model lean, and checking the result. Importing this loads no framework."""

from slimskip.conversion.models import convert as convert
from slimskip.conversion.models import register_rule as register_rule
from slimskip.conversion.models import report as report
from slimskip.conversion.recomputation import recompute as recompute
from slimskip.conversion.replayable import register_replayable as register_replayable
from slimskip.conversion.verification import verify as verify
