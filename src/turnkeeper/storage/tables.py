"""The tables that every backend has. Each module that is named here owns its own."""

from turnkeeper.storage import cron, deliveries, inbox, tokens

TABLES = (inbox.TABLES, cron.TABLES, deliveries.TABLES, tokens.TABLES)
