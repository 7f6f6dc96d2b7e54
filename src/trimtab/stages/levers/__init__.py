"""Stages whose directions come from the model's own parts: neurons, dictionary features and concepts."""
