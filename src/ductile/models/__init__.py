"""Loading, adapting and exporting transformers models."""
