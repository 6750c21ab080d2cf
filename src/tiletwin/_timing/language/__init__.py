"""Prices a whole language model from its configuration."""
