"""The protocol text, its JSON Schema and its conformance vectors, as package data."""
