"""A matrix product on a resolved device, with `numpy.matmul`'s shapes."""

from tiletwin._arrays import Array
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.distribute import multiply_on_cluster
from tiletwin._ops.matmul.prepared import Prepared
from tiletwin._ops.matmul.scales import as_operand
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._ops.matmul.tiling import multiply_all


def multiply(
    execution: Execution,
    a: Array,
    b: Array | Prepared,
    c: Array | None = None,
    scales: tuple[Array | None, Array | None] = (None, None),
    *,
    finished: bool = True,
) -> Array:
    """`a @ b`, accumulated onto `c`. Unless `finished`, the sums still await `Engine.finish`."""
    shapes, engine = matmul_shapes(a.shape, b.shape), engine_of(execution.device)
    if isinstance(b, Prepared):
        right = b._packed_for(engine, execution.threads)
    else:
        right = engine.admit(1, as_operand(1, b, scales[1])).with_one_batch_axis()
    left = engine.admit(0, as_operand(0, a, scales[0])).map(shapes.fold_rows)
    start = None if c is None else shapes.fold_rows(shapes.stretched(c, "c"))
    if execution.client is not None:
        return shapes.unfold(multiply_on_cluster(execution, left, right, start, shapes.n, finished))
    result = multiply_all(engine, left, right, start, shapes.n, finished, execution.threads, execution.progress)
    return shapes.unfold(result)
