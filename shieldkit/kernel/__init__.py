"""All that must be right for a released action to be safe. See the manual's architecture page."""
