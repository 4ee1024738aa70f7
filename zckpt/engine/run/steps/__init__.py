"""The steps in one directory: which there are, which are intact, and which old ones go."""
