"""This package notices each backward pass, access to `.grad`, clear, clip and update, for every tensor that trains.

It runs on every training step, where even a Python call is a noticeable cost. So its functions test inline whether
there is anything to do, and loop with `map` and the like, which run in C.
"""
