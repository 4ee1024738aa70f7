"""Loading, from the match with the state to the copy into it. Start at `protocol`."""
