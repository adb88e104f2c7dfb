"""The command line: one module for each command, as a thin adapter over the operations."""
