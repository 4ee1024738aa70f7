"""Places that a checkpoint is published to, and only read from: web servers and zip files."""
