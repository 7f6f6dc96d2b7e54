"""The ideas that every other part shares: examples, directions, edits and the artifact store."""
