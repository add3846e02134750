"""The applied gradient had the wrong value."""
