"""The client's names for what a server holds."""

from __future__ import annotations

import itertools

from ext_backend_remote.client.connection import Connection

#: No two connections share a number, so a handle that reached the wrong server would name nothing there.
new_number = itertools.count(1).__next__


class Handle:
    """Something that the server holds for as long as this lives."""

    __slots__ = ("number", "connection")

    def __init__(self, connection: Connection, number: int) -> None:
        self.connection = connection
        self.number = number

    def __del__(self) -> None:
        self.connection.free(self.number)
