"""What a CUDA core computes beside the matrix unit: its special functions, the maths on them, and sums."""
