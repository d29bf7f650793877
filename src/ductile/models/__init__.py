"""transformers models, in and out."""
