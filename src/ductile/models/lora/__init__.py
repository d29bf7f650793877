"""LoRA adapters on floating or quantised weights, to and from PEFT."""
