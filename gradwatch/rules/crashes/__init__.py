"""PyTorch raised, and the report explains why."""
