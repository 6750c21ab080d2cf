# The public names. Type checkers read this list, and so does __init__.py.

from . import (
    ggml as ggml,
    programs as programs,
    reference as reference,
    sparse_core as sparse_core,
    testing as testing,
    tiles as tiles,
    torch as torch,
)
from ._analysis.diagnose.verdict import Diagnosis as Diagnosis, diagnose as diagnose
from ._analysis.explain.attribution import Explanation as Explanation, explain as explain
from ._analysis.tune.cheapest import Tuning as Tuning, tune as tune
from ._devices.base import Device as Device, Evidence as Evidence
from ._devices.lookup import device as device
from ._errors import (
    DeviceError as DeviceError,
    InputError as InputError,
    NotModelledError as NotModelledError,
    TiletwinError as TiletwinError,
)
from ._files.sources import load as load
from ._ops.catalogue import resolve as resolve
from ._ops.conversions import cast as cast, quantize as quantize
from ._ops.matmul.call import Prepared as Prepared, matmul as matmul, prepare as prepare
from ._ops.vector.calls import (
    add as add,
    column_max as column_max,
    column_sum as column_sum,
    exp as exp,
    l2_norm as l2_norm,
    layer_norm as layer_norm,
    mul as mul,
    reciprocal as reciprocal,
    rms_norm as rms_norm,
    router_normalize as router_normalize,
    row_max as row_max,
    row_sum as row_sum,
    rsqrt as rsqrt,
    run_program as run_program,
    sigmoid as sigmoid,
    silu as silu,
    silu_mul as silu_mul,
    softmax as softmax,
    sub as sub,
)
from ._probing.fit import Probed as Probed, probe as probe
from ._probing.verify import Verification as Verification, verify as verify
from ._scoring.compare import compare as compare
from ._scoring.score import Score as Score
from ._timing.estimate import Estimate as Estimate, estimate as estimate

__version__: str
