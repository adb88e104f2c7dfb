"""Run records, status, alerts and the heartbeat."""
