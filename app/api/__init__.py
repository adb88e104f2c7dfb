"""The HTTP API: a thin adapter over the runner and the operations."""
