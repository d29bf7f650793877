"""Trials: self-tests that each GPU kernel must pass on the real device, at start-up, before it is used."""
