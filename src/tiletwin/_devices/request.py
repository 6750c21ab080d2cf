"""A call without its data: all that a library looks at when it chooses a kernel."""

from typing import Any, Literal, NamedTuple

from tiletwin._formats.catalogue import Format

Step = Literal["product", "add", "mul", "function", "row_sum", "column_sum", "max", "mean", "centre", "buffer"]
"""The kinds of work that an op does. `mean` scales its sums, and `buffer` passes results from step to step."""
Steps = frozenset[Step]


class Described(NamedTuple):
    format: Format
    shape: tuple[int, ...]


class Request(NamedTuple):
    op: str
    steps: Steps
    own: tuple[Format, ...]
    """The formats of the operands that decide a default `dtype`."""
    functions: frozenset[str] = frozenset()
    """Those that the op's stages evaluate, such as exp."""
    arguments: tuple[tuple[str, Any], ...] = ()
    """Each array as `Described`, and each number and option as it is. Only a preset is told them."""

    def get(self, name: str) -> Any:
        """None for an argument that was not given."""
        return dict(self.arguments).get(name)

    def shape(self, name: str) -> tuple[int, ...]:
        """That of a Python number is ()."""
        return getattr(self.get(name), "shape", ())


def only_accumulates(steps: Steps) -> bool:
    """Whether the result is simply what the accumulator holds."""
    return steps <= {"product", "add", "mul"}
