"""The recipe's keys, its parser, and the conversion of its keys into library settings."""
