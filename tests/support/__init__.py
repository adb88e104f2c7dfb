"""Harnesses and factories that the tests share."""
