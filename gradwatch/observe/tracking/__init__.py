"""What runs on every step: it notices each pass, access, clear, clip and update, for every leaf."""
