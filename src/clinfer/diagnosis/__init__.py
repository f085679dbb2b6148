"""Finds out what is wrong: with a result, with the drivers, or with the kernels on a device. Internal."""
