"""What the specification defines. No I/O."""
