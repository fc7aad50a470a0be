"""Moving from OpenClaw: `turnkeeper import`, and what to know before going back."""
