"""Matrix units: the rules by which they add products, and the loops and packing that all rules share."""
