"""Where rows, transcripts and runs are kept.

`interface` says what a backend must do, and `opening` picks one: `files` or `postgres`. The two
never import each other. They share `sql` (the tables, and their migrations), `format` (the bytes
of rows and transcripts), and the modules beside this one.
"""
