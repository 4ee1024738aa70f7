"""Several ranks write one Hugging Face folder from the pieces that they hold. Start at `protocol.py`."""
