"""Training and prediction from a site's own files, without code."""
