"""From a microbatch to its loss."""
