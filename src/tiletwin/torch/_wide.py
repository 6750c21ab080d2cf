"""Runs a model in a wider format than its own, without a second copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from tiletwin.torch._unit import tensors_in

_LOOKUPS = (torch.ops.aten.embedding.default, torch.ops.aten.index_select.default)
"""Their results are widened, and not their tables."""


def is_narrower(dtype: object, wide: Any) -> bool:
    """A cast to fp8 is a part of the model, and so it stays."""
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and 1 < dtype.itemsize < wide.itemsize


class _Widening(TorchDispatchMode):  # type: ignore[misc]
    """Each op's operands are widened as it runs, and so is every dtype that the model asks for."""

    def __init__(self, wide: Any) -> None:
        super().__init__()
        self._wide = wide

    def _widened(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.to(self._wide) if is_narrower(x.dtype, self._wide) else x
        return self._wide if is_narrower(x, self._wide) else x

    def __torch_dispatch__(self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func._can_decompose():  # in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if func is torch.ops.aten._grouped_mm.default and (args[0].ndim, args[1].ndim) == (2, 3):
            return self._experts(*args, **kwargs)
        # Random numbers depend on their dtype, and both sides of a comparison have to draw the same.
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.name()
        if not (is_draw or func in _LOOKUPS):
            args, kwargs = tree_map(self._widened, (args, kwargs))
        return tree_map(self._widened, func(*args, **kwargs))

    def _experts(self, rows: Any, weights: Any, offs: Any, bias: Any = None, out_dtype: object = None) -> Any:
        """PyTorch's grouped product has no float64 form. Rows past the last group are zero."""
        *groups, rest = rows.to(self._wide).tensor_split(offs.tolist())
        products = [
            x @ weights[index].to(self._wide) + (0 if bias is None else bias[index]) for index, x in enumerate(groups)
        ]
        return torch.cat([*products, rest.new_zeros(len(rest), weights.shape[2])])

    def _in_place(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The target may be one of the model's own narrow buffers, and it sets the format."""
        target = kwargs.get("out", args[0] if args else None)
        if isinstance(target, torch.Tensor) and target.is_floating_point():
            args = tuple(
                x.to(target.dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args
            )
        return func(*args, **kwargs)


@contextmanager
def _forgetting_tables(model: Any, wide: Any) -> Iterator[None]:
    """A module that keeps a table from its first call, as some rotary embeddings do, must not keep a wide one."""
    before = {module: (dict(vars(module)), dict(module._buffers)) for module in model.modules()}
    try:
        yield
    finally:
        for module, (attributes, buffers) in before.items():
            old = attributes | buffers
            new = [x for name, x in (vars(module) | module._buffers).items() if x is not old.get(name)]
            if any(x.dtype == wide for x in tensors_in(new)):
                for store, kept in ((vars(module), attributes), (attributes["_buffers"], buffers)):
                    store.clear()
                    store.update(kept)


@contextmanager
def widened(model: Any, wide: Any) -> Iterator[None]:
    """Within the block the model computes in `wide`. Its inputs are the caller's to widen."""
    # Biases and recurrent layers' weights have their dtypes checked before any op is dispatched.
    checked = {
        name: weight.detach().to(wide)
        for prefix, module in model.named_modules()
        for name, weight in module.named_parameters(prefix, recurse=False)
        if not torch.nn.parameter.is_lazy(weight) and is_narrower(weight.dtype, wide)
        if weight.ndim == 1 or isinstance(module, torch.nn.RNNBase)
    }
    with _forgetting_tables(model, wide), _reparametrize_module(model, checked), _Widening(wide):
        yield
