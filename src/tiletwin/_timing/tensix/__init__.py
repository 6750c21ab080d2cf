"""Tenstorrent's cards."""
