"""Keys and rows, and the rules that change them. No I/O."""
