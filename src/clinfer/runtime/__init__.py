"""From groups of nodes to bound launches, and running them. Internal."""
