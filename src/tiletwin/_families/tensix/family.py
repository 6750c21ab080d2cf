"""The parts of this family, as the rest of tiletwin reaches them."""

from tiletwin._families.tensix import defaults, diagnosing, explaining, hosting, snippets, tuning
from tiletwin._families.tensix.core import TensixCore
from tiletwin._families.tensix.engine import TensixEngine
from tiletwin._ops.family import Family

FAMILY = Family(TensixEngine, TensixCore, defaults, diagnosing, explaining, tuning, snippets, hosting)
STAND_IN = "tiletwin.ttnn._stand_in"
