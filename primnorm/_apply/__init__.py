"""Post-ops on their own."""
