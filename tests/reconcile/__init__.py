"""Tests of `app.reconcile`."""
