"""Tests of `app.integrations.earthranger`."""
