"""Joins the compiler, the tuner and the runtime for a session. Internal."""
