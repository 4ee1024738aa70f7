"""Save, load, open, verify, reshard and the manager: a plan carried out on a storage."""
