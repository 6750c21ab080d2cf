"""Chips whose matrix unit is a list of instructions, each with a rule for its rounding."""
