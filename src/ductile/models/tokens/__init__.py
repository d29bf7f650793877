"""New tokens: in the tokenizer, and as rows of the embedding and the head."""
