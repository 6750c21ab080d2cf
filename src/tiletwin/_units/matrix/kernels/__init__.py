"""The vector code that several rules share, and the loops around them."""
