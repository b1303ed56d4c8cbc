"""`ffm init`: drafts a schema from a sample of the data."""
