"""What all the sessions of one runtime share."""
