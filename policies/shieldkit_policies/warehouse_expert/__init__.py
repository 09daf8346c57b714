"""The careful controller that a warehouse would already have."""
