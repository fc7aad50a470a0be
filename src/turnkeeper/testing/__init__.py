"""Stand-ins for testing programs that use Turnkeeper."""
