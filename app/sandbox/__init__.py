"""Stateful fake servers for the external services, and a simulated fleet."""
