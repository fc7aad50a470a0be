"""Work that no caller asked for just now: cron, heartbeats and maintenance."""
