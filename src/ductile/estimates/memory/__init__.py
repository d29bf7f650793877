"""The memory of a layout's busiest rank."""
