"""How long an edit or an adapter lasts: under fine-tuning, forced openings, and text around the prompt."""
