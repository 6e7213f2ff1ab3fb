"""What outlives a run: the ports, the invites and the certificate authority."""
