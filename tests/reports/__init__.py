"""Tests of `app.reports`."""
