"""NVIDIA tensor cores and AMD matrix cores."""
