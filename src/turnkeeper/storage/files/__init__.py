"""Storage in OpenClaw's files, with a SQLite journal beside them."""
