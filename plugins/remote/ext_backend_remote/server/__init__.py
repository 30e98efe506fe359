"""The server, which has the device. It trusts nothing that a client sends."""
