"""`ext new-backend NAME`."""

from typing import Any


def add_commands(commands: Any) -> None:
    """Add this module's command."""
