"""The Gundi platform: its portal, its activity log and its sensors API."""
