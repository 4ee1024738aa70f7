"""Blocks that several ranks need in a load: who needs which, who takes charge of each, and how it reaches the rest."""
