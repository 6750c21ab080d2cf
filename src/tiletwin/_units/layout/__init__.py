"""Compiled code that moves operands into their panels, and the narrow codes in which weights are kept."""
