"""The one way in for a write: admit, validate, journal, acknowledge."""
