"""EdgeTech Trap Tracker as a source. Start with `actions.py`, and then `source.py`."""
