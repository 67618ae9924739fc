"""The array interface, and the formats that store arrays."""
