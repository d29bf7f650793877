"""What the training loop reports to, between rounds."""
