"""The schema, the settings and the stored formats."""
