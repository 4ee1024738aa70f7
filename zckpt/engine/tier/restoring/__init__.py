"""Load a step from whatever copies of its blocks survive, and make the copies whole again. Start at `source`."""
