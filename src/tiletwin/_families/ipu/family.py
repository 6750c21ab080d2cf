"""The IPU's arithmetic is not modelled, so it has none of a family's parts."""

FAMILY = None
