"""A model and a target into executables. Internal."""
