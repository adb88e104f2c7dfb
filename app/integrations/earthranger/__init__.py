"""An EarthRanger Buoy site as a target. Start with `target.py`."""
