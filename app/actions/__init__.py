"""The runner, the scheduler and the connections file. Start with `runner.py`."""
