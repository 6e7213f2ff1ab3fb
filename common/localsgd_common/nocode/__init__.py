"""What both ends of a no-code run know about the data."""
