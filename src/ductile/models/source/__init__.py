"""The model that a run starts from, as it was published: what an export gives back."""
