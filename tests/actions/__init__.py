"""Tests of `app.actions`."""
