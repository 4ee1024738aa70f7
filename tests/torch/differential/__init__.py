"""A seeded differential test, whose oracle is torch's own `torch.save`, `torch.load` and `load_state_dict`.

A seed draws a training job that saves and one that loads (`draws.py`), from the parts in `layers.py`, `hooks.py` and
`optimizers.py`. The state travels between them by each of the `routes.py`, and `judge.py` says whether the loaded job
and its next three steps are right. The suite runs a few seeds. To run more, or one again:

    python -m tests.torch.differential --draws 5000 --start 0
    python -m tests.torch.differential --draws 1 --start 17 --route direct
"""
