"""An agent says what neurons or features respond to, and its claims are scored on texts that it never saw."""
