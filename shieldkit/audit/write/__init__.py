"""Writing the log. A decision waits for this code, so it is trusted like the kernel."""
