"""torch's objects that have state: modules, optimizers, schedulers and data loaders."""
