"""LoRA adapters on floating-point or quantised weights, and their import from and export to PEFT."""
