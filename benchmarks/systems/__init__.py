"""The same averaging job on localsgd, on its peers and on a bare gRPC stream."""
