"""The folder of DeepSpeed's `save_checkpoint`, read without DeepSpeed.

`names` recognises one, and needs no torch. `reader.read` gives it the form in which zckpt saves a live engine.
"""
