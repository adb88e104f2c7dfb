"""The functions that a command and its HTTP route share. `registry.py` lists them."""
