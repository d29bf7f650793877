"""`ductile check`: a few steps on real hardware, twice, to see that the bits hold and how fast it is."""
