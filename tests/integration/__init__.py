"""End-to-end scenarios that span several packages."""
