"""The products of llama.cpp's CUDA backend, for `preset=llama.cpp`."""
