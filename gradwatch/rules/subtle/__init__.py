"""This package holds the rules about programs that apply each gradient once, and still do not do what they say."""
