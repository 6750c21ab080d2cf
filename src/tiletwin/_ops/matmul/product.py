"""A matrix product on a resolved device, with `numpy.matmul`'s shapes."""

from functools import partial

from tiletwin._arrays import Array
from tiletwin._ops.execution import Execution
from tiletwin._ops.family import engine_of
from tiletwin._ops.matmul.distribute import multiply_on_cluster
from tiletwin._ops.matmul.engine import Matrices
from tiletwin._ops.matmul.prepared import Prepared
from tiletwin._ops.matmul.scales import as_operand
from tiletwin._ops.matmul.scaling import recipe_of
from tiletwin._ops.matmul.shapes import matmul_shapes
from tiletwin._ops.matmul.tiling import multiply_all
from tiletwin._units.panels import Packed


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
    start = None if c is None else shapes.fold_rows(shapes.stretched(c, "c"))

    def on_unit(how: Execution, left: Matrices, right: Matrices | Packed, c: Array | None, finished: bool) -> Array:
        if how.client is not None:
            return multiply_on_cluster(how, left, right, c, shapes.n, finished)
        return multiply_all(engine, left, right, c, shapes.n, finished, how.threads, how.progress)

    right: Matrices | Packed
    if recipe := recipe_of(execution.device):
        outside = execution.peaks[recipe.scaling] if execution.peaks else (None, None)
        if isinstance(b, Prepared):
            right, scale_b = b._laid_out(execution.device, execution.threads)
        else:
            values, scale_b = recipe.fitted(1, as_operand(1, b, None).values, outside[1]).with_one_batch_axis()
            right = Matrices(values)
        assert scale_b is not None
        left = recipe.fitted(0, as_operand(0, a, None).values, outside[0]).map(shapes.fold_rows)
        total = recipe.product(execution, partial(on_unit, c=None, finished=False), left, right, scale_b, start)
        return shapes.unfold(engine.finish(total) if finished else total)

    if isinstance(b, Prepared):
        right = b._laid_out(execution.device, execution.threads).panels
    else:
        right = engine.admit(1, as_operand(1, b, scales[1])).with_one_batch_axis()
    left = engine.admit(0, as_operand(0, a, scales[0])).map(shapes.fold_rows)
    return shapes.unfold(on_unit(execution, left, right, start, finished))
