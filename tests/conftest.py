import os

os.environ["GRADWATCH_TESTING"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
