"""Tests of `app.monitoring`."""
