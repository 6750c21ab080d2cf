"""Sums that will be rounded to a short format: decide most with plain arithmetic, and redo the rest exactly.

The proof is in docs/filter.md.
"""
