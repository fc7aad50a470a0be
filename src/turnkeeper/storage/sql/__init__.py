"""The tables that both backends have, and the SQL for each."""
