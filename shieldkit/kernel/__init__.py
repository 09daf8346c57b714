"""All that must be right for a released action to be safe. docs/architecture.md walks through it."""
