# The public names. Type checkers read this list, and so does __init__.py.

from . import (
    ggml as ggml,
    jax as jax,
    programs as programs,
    reference as reference,
    sparse_core as sparse_core,
    testing as testing,
    tiles as tiles,
    torch as torch,
    triton as triton,
    ttnn as ttnn,
)
from ._analysis.diagnose.verdict import Diagnosis as Diagnosis, diagnose as diagnose
from ._analysis.explain.attribution import Explanation as Explanation, explain as explain
from ._analysis.survey import Survey as Survey, survey as survey
from ._analysis.tolerance.tightest import ScheduleNeed as ScheduleNeed, Tolerance as Tolerance, tolerance as tolerance
from ._analysis.tune.cheapest import Tuning as Tuning, tune as tune
from ._devices.base import Device as Device
from ._devices.evidence import Evidence as Evidence
from ._devices.lookup import device as device
from ._errors import (
    DeviceError as DeviceError,
    InputError as InputError,
    NotModelledError as NotModelledError,
    TiletwinError as TiletwinError,
)
from ._files.sources import load as load
from ._models.schedules import keep_schedule as keep_schedule
from ._models.tune.quickest import ModelTuning as ModelTuning
from ._ops.catalogue import resolve as resolve
from ._ops.conversions import cast as cast, quantize as quantize
from ._ops.definitions.arithmetic import (
    add as add,
    div as div,
    fma as fma,
    mul as mul,
    silu_mul as silu_mul,
    sub as sub,
)
from ._ops.definitions.attention import attention as attention
from ._ops.definitions.cumsum import cumsum as cumsum
from ._ops.definitions.functions import (
    cos as cos,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    gelu as gelu,
    log as log,
    reciprocal as reciprocal,
    relu as relu,
    rsqrt as rsqrt,
    sigmoid as sigmoid,
    silu as silu,
    sin as sin,
    softplus as softplus,
    sqrt as sqrt,
    square as square,
    tanh as tanh,
    typecast as typecast,
)
from ._ops.definitions.linear import linear as linear
from ._ops.definitions.matmul import matmul as matmul, prepare as prepare
from ._ops.definitions.pools import (
    column_max as column_max,
    column_sum as column_sum,
    max as max,
    mean as mean,
    row_max as row_max,
    row_sum as row_sum,
    sum as sum,
)
from ._ops.definitions.power import pow as pow
from ._ops.definitions.row_programs import (
    l2_norm as l2_norm,
    layer_norm as layer_norm,
    log_softmax as log_softmax,
    rms_norm as rms_norm,
    router_normalize as router_normalize,
    run_program as run_program,
    softmax as softmax,
)
from ._ops.matmul.prepared import Prepared as Prepared
from ._probing.fit import Probed as Probed, probe as probe
from ._probing.verify import Verification as Verification, verify as verify
from ._scoring.compare import compare as compare
from ._scoring.score import Score as Score
from ._timing.audit import Audit as Audit, audit as audit
from ._timing.estimate import Estimate as Estimate, estimate as estimate
from ._timing.language.estimate import ModelEstimate as ModelEstimate, estimate_model as estimate_model
from ._timing.planning.plan import Planning as Planning, plan as plan

__version__: str
