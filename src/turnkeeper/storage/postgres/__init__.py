"""Storage in PostgreSQL, shared by any number of runtimes. The database does all coordination."""
