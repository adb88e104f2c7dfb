"""HTTP clients, the retry policy, deadlines and concurrency limits."""
