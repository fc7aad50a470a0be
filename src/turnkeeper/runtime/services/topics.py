"""What a runtime can subscribe to, of the other runtimes' events. The names are a stored format.

A session's key is the topic of all its events, and `topic_of` in `events` gives each kind's.
"""

CRON = "cron"
"""Every event of a job."""
SCHEDULE = "schedule"
"""A job was added or updated, so it may be due sooner."""
HEARTBEATS = "heartbeats"
"""The end of a heartbeat's run."""
