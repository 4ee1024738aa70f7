"""Pure geometry: regions, grids, and who writes and reads what. No I/O."""
