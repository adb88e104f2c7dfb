"""Tests of `app.sandbox`."""
