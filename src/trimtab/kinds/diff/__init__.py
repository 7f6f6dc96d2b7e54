"""What a fine-tune changed, found without labels."""
