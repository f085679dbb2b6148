"""Who takes which node, and which nodes share a kernel. Internal."""
