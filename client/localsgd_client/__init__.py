"""The client: `join`, its optimizer hooks, the connection and the data readers."""
