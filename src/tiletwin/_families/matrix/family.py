"""The parts of this family, as the rest of tiletwin reaches them."""

from tiletwin._families.matrix import defaults, diagnosing, explaining, hosting, snippets, tuning
from tiletwin._families.matrix.core import IeeeCore
from tiletwin._families.matrix.engine import MatrixEngine
from tiletwin._ops.family import Family

FAMILY = Family(MatrixEngine, IeeeCore, defaults, diagnosing, explaining, tuning, snippets, hosting)
