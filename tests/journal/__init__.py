"""`roll_journal` on its own."""
