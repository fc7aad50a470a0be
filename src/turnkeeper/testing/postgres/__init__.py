"""A simulated PostgreSQL server, for the real backend to run against. It needs psycopg."""
