"""Train a LoRA adapter, and keep a trait out of it."""
