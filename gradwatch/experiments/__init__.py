"""The extra passes of `gradwatch check`, with their rules. Only `observe/` in here imports torch."""
