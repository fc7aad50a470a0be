"""Cron jobs and their run log, in SQL."""

TABLES = ""
