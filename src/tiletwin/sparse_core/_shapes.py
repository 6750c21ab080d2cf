"""The sizes that the design fixes."""

LANES = 32
"""A warp's lanes, the bits of a bitmap, and the side of a warp's output tile."""
STEPS = 16
"""The depth of a warp tile along K."""
MULTIPLIERS = 128
"""Of one tensor unit."""
OMMA_SIDES = 4, 8, 16, 32
"""Each group of an operand's 32 values needs a predicate, of which there are eight."""
BLOCK_SIDE = 4
"""A thread block is this many warps each way, and so has 128x128 outputs."""
VALUE_BYTES, SUM_BYTES, BITMAP_BYTES = 2, 4, 4
