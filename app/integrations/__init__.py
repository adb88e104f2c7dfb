"""One package for each external gear service, and the registry of integration types."""
