"""This package holds the rules that tell from the training curves that a run is not learning, whatever the cause."""
