"""Loading an mmengine config, and each edit that a plan makes to it."""
