"""Model families. Each is one class here, and one entry in `FAMILIES` in the registry."""
