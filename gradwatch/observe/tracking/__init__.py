"""This package runs on every step. It notices each backward pass, access to `.grad`, clear, clip and update, for every
leaf. Python calls are dear here, so its functions test inline whether there is anything to do."""
