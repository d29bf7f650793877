"""The recipe's keys, its parser, and turning its keys into the library's settings."""
