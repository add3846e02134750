"""The gradient arrives, and what surrounds the update is wrong."""
