"""This package holds the rule about saved weights. The rest of its group, on loaders, is in `experiments/rules/`."""
