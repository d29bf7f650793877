"""`ductile check`: train a few steps on two layouts, compare the bits, and report the speed."""
