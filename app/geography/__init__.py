"""Checks of positions against the coastline."""
