"""The one training loop, with objectives as plug-ins, and the stage that trains a LoRA adapter with it."""
