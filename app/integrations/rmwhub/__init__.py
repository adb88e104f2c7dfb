"""RMW Hub as a source (`source.py`, `adapter.py`) and as a target (`upload.py`)."""
