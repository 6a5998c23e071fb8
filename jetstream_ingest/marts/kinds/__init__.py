"""A builder for each kind of mart. Every build can be killed and repeated."""
