"""Recipes put a run together from names, paths and settings, and read a saved run back."""
