"""Records a run for `gradwatch compare`."""
