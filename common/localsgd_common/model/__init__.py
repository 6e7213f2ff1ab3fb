"""A model as both ends see it: its layout, and how transfers are cut up."""
