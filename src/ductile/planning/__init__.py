"""What a job would need, worked out with no weights and no ranks."""
