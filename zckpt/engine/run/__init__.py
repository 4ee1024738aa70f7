"""A run's directory of checkpoints: the manager, its schedule, retention and the mirror."""
