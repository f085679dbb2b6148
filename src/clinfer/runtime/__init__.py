"""Allocates, binds and runs executables. It knows nothing of formats, passes, kernels or tuning. Internal."""
