"""What users hold: sessions, runs and deliveries."""
