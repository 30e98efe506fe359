"""The conformance suite for backends, and checks for ops."""
