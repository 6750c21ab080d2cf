"""Graphcore's IPU, whose timing is modelled but not its arithmetic."""
