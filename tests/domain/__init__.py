"""Tests of `app.domain`."""
