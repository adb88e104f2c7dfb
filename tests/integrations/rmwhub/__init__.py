"""Tests of `app.integrations.rmwhub`."""
