"""Recipes, and the loop that runs a task sequence."""
