"""Optimizers, with their state keyed by parameter name. Start at `holder`."""
