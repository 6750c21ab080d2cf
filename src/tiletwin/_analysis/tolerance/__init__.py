"""The `atol` and `rtol` that sound kernels need."""
