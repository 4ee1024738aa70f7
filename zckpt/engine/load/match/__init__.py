"""Pair a state with a saved tree, and plan the load without changing anything. Start at `matcher`."""
