"""From a checkpoint to a transformers folder or a PEFT adapter."""
