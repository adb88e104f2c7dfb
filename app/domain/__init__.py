"""The gear model, the planner and the circuit breaker, with no I/O and no clock."""
