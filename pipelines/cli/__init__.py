"""The `ffm` command."""
