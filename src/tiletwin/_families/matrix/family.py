"""The parts of this family, as the rest of tiletwin reaches them."""

from tiletwin._errors import NotModelledError
from tiletwin._families.matrix import defaults, diagnosing, explaining, hosting, snippets, tuning
from tiletwin._families.matrix.core import IeeeCore
from tiletwin._families.matrix.device import MatrixDevice, is_integer
from tiletwin._families.matrix.engine import MatrixEngine
from tiletwin._families.matrix.integer_engine import IntegerEngine
from tiletwin._ops.family import Family
from tiletwin._ops.matmul.engine import Engine


def _engine(device: MatrixDevice) -> Engine:
    return IntegerEngine(device) if is_integer(device) else MatrixEngine(device)


def _core(device: MatrixDevice) -> IeeeCore:
    if is_integer(device):
        raise NotModelledError(defaults.ONLY_PRODUCTS)
    return IeeeCore(device)


FAMILY = Family(_engine, _core, defaults, diagnosing, explaining, tuning, snippets, hosting)
STAND_IN = "tiletwin._cuda"
