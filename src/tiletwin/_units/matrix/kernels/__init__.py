"""The fast kernels. `multiply` holds the loops, and each other module the vector form of a rule."""
