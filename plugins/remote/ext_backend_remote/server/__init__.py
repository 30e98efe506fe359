"""The side that has the device. It trusts nothing that a client sends."""
