"""Found by `gradwatch check`, which runs extra passes."""
