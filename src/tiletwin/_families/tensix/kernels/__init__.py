"""Libraries' own kernels. A module here lists its `LibraryKernel`s in `KERNELS`."""
