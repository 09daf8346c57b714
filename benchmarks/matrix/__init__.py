"""Every built-in component through every interface, and the peers beside them."""
