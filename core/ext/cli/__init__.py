"""The `ext` command."""
