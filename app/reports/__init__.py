"""Read-only reports: the audit, explain, history and the run response."""
