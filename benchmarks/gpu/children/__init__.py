"""The programs that `make gpu` runs as child processes. Unlike the command itself, they import torch."""
