"""The contract between client and server: the schema, its stubs, and the codecs that both sides use."""
