"""NVIDIA's and AMD's cards."""
