"""Timings of the real service and commands against the sandbox. `registry.py` lists them."""
