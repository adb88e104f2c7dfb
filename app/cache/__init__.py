"""The indexed in-memory cache of gear records, and the poller that writes it."""
