"""Tenstorrent's chips."""
