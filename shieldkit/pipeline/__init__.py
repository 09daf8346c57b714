"""One decision: validate, constraints, projector, verify, fallback."""
