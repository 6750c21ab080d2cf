"""IPU21: the kernels of one tile, the exchange, and whole plans."""
