"""One module for each benchmark. `harness.case` finds them, and says what a module must define."""
