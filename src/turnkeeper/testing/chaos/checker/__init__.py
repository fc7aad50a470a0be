"""Holds what clients were told against what is on disk. It shares no code with the runtime."""
