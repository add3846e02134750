"""The run is plainly not learning, whatever the cause."""
