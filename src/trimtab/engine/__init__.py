"""All access to models. `spec`, `source` and `families` import no torch, so a cached run never pays for it."""
