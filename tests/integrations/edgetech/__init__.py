"""Tests of `app.integrations.edgetech`."""
