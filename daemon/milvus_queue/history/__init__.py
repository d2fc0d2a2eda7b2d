"""Questions to the journal's history, asked from outside the daemon."""
