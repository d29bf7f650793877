"""The libraries that Ductile is compared with, each set up as its documentation advises."""
