"""Tests of app.transport."""
