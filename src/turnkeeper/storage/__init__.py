"""Where rows, transcripts and runs are kept."""
