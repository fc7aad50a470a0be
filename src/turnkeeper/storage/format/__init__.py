"""The formats of rows and transcripts, which both backends read."""
