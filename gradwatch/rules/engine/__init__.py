"""This package says what a rule is, runs the rules, and leaves one finding for each cause. Start with `rule.py`."""
