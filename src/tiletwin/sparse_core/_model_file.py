"""Gets a model and its inputs from a user's script, for the command line."""

import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tiletwin._arrays import Array
from tiletwin._errors import InputError, TiletwinError
from tiletwin._extras import import_extra


def split_source(source: str) -> tuple[Path, str]:
    path, _, name = source.rpartition(":")
    if not (path.endswith(".py") and name.isidentifier()):
        raise InputError(f"Name a model as FILE.py:NAME, such as net.py:build, not {source!r}.")
    return Path(path), name


@contextmanager
def users_code(source: str) -> Iterator[None]:
    """It can import its neighbours, what it prints stays out of the report, and its failure is one line."""
    before = sys.argv, sys.path[:]
    path, _ = split_source(source)
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            yield
    except TiletwinError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot run {source}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv, sys.path[:] = before


def load_model(source: str, arrays: Sequence[Array]) -> tuple[Any, object]:
    """The name is a model, a pair of a model and its inputs, or a function that returns either."""
    torch = import_extra("torch", "torch", "--model")
    path, name = split_source(source)
    found = runpy.run_path(str(path)).get(name)
    if callable(found) and not isinstance(found, torch.nn.Module):
        found = found()
    model, inputs = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{name} in {path} must be a torch.nn.Module, (model, inputs), or a function that returns either."
        )
    if arrays:
        own = next((x.dtype for x in model.parameters() if x.is_floating_point()), torch.float32)
        inputs = tuple(
            torch.tensor(x) if x.dtype.kind in "iub" else torch.tensor(x.astype(float), dtype=own) for x in arrays
        )
    if inputs is None:
        raise InputError(f"The model needs an input. Give it as an array, or have {name} return (model, inputs).")
    return model, inputs
