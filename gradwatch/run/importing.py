"""Runs code once the program has imported a module, such as torch."""

from gradwatch.dry.importing import AfterImport

__all__ = ["AfterImport"]
