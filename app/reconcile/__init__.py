"""The reconcile loop, its executor and its results. Start with `loop.py`."""
