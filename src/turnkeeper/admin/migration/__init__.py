"""`turnkeeper migrate`: copying everything between a state directory and a database."""
