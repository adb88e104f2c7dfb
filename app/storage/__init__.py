"""Values, leases and the journal: in SQLite on one machine, in Redis for replicas."""
