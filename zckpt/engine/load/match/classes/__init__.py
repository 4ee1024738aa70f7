"""The rules for values that were saved with a label, and whose class the state supplies (`zckpt.format.classes`)."""
