"""The parsers that read what a caller or a disk gives them, fed anything at all."""
