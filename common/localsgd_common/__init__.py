"""What both ends share: settings, tensor layout, codecs, algorithms and errors."""
