"""The page that shows gear on a map, as the audit file and as the live console."""
