"""Tests of `app.integrations`."""
