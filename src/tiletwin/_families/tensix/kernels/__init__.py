"""The compute kernels of ttnn 0.81.1, step by step. The preset chooses among them as ttnn's host does."""
