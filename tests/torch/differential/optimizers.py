"""Optimizers, ways to group their parameters, and schedulers."""

from functools import partial

import torch
from torch import optim
from torch.optim import lr_scheduler, swa_utils


class Preconditioned(optim.Optimizer):
    """Like optimizers from outside torch, it keeps a plain count, a float32 moment and a list of square matrices."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "decay": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.sub_(self._direction(param.grad.float(), self.state[param], group["decay"]) * group["lr"])

    @staticmethod
    def _direction(grad, state, decay):
        if not state:
            state.update(count=0, moment=torch.zeros_like(grad))
            state["factors"] = [torch.eye(size, dtype=torch.float32) for size in grad.shape]
        state["count"] += 1
        state["moment"].mul_(decay).add_(grad)
        for factor in state["factors"]:
            factor.add_(grad.square().sum())
        return state["moment"] / (state["count"] + sum(factor.mean() for factor in state["factors"]))


def adam_with_hooks(params, **options):
    """Saves its first moments under another name, and doubled."""

    def moved(contents, old, new, factor):
        states = {key: dict(state) for key, state in contents["state"].items()}
        for state in states.values():
            state[new] = state.pop(old) * factor
        return contents | {"state": states}

    adam = optim.Adam(params, **options)
    adam.register_state_dict_post_hook(lambda _, contents: moved(contents, "exp_avg", "first", 2))
    adam.register_load_state_dict_pre_hook(lambda _, contents: moved(contents, "first", "exp_avg", 0.5))
    return adam


OPTIMIZERS = {
    "Adadelta": optim.Adadelta,
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "Adam": optim.Adam,
    "Adam with amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "Adam with hooks": adam_with_hooks,
    "Adamax": optim.Adamax,
    "AdamW": optim.AdamW,
    "ASGD": partial(optim.ASGD, t0=1),
    "LBFGS": partial(optim.LBFGS, max_iter=2, history_size=3),
    **({"Muon": partial(optim.Muon, ns_steps=1)} if hasattr(optim, "Muon") else {}),  # since torch 2.9
    "NAdam": optim.NAdam,
    "Preconditioned": Preconditioned,
    "RAdam": optim.RAdam,
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
    "SGD": optim.SGD,
    "SGD with momentum": partial(optim.SGD, momentum=0.9, dampening=0.1),
    "SparseAdam": optim.SparseAdam,
}
FUSED = ("Adagrad", "Adam", "AdamW", "Adam with amsgrad", "SGD with momentum")

#: Each takes the parameters, and gives a list of groups: their parameters, and their rate or None for the default.
GROUPINGS = {
    "one": lambda params: [(params, None)],
    "one, reversed": lambda params: [(params[::-1], None)],
    "two alike": lambda params: [(params[::2], None), (params[1::2], None)],
    "two alike, swapped": lambda params: [(params[1::2], None), (params[::2], None)],
    "two rates": lambda params: [(params[::2], 0.03), (params[1::2], 0.002)],
    "two rates, swapped": lambda params: [(params[1::2], 0.002), (params[::2], 0.03)],
    "two rates, one split": lambda params: [(params[::2], 0.03), (params[1::4], 0.002), (params[3::4], 0.002)],
    "all but the first": lambda params: [(params[1:], None)],
}


def warm_up(step, length):
    return min(1, (step + 1) / length)


class Decay:
    """`LambdaLR` saves the attributes of an object like this."""

    def __init__(self):
        self.factor = 0.5 + torch.rand(()).item() / 2

    def __call__(self, step):
        return self.factor**step


def decaying(optimizer):
    """The groups start at their own rates, which may be equal, and each decays in its own way."""
    return lr_scheduler.LambdaLR(optimizer, [Decay() for _ in optimizer.param_groups])


class Wrapped:
    """An object around a scheduler, as training frameworks have."""

    def __init__(self, optimizer):
        self.scheduler = sequential(optimizer)

    def step(self):
        self.scheduler.step()

    def state_dict(self):
        return self.scheduler.state_dict()

    def load_state_dict(self, contents):
        self.scheduler.load_state_dict(contents)


def rates(optimizer, factor):
    return [float(group["lr"]) * factor for group in optimizer.param_groups]


def sequential(optimizer):
    first = lr_scheduler.LinearLR(optimizer, 0.5, total_iters=3)
    last = lr_scheduler.CosineAnnealingLR(optimizer, 5)
    return lr_scheduler.SequentialLR(optimizer, [first, last], [3])


def chained(optimizer):
    links = [lr_scheduler.ConstantLR(optimizer, 0.5, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    return lr_scheduler.ChainedScheduler(links)


def nested(optimizer):
    return lr_scheduler.ChainedScheduler([sequential(optimizer), chained(optimizer)])


SCHEDULERS = {
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "multi-step": partial(lr_scheduler.MultiStepLR, milestones=[1, 3, 3]),
    "polynomial": partial(lr_scheduler.PolynomialLR, total_iters=8),
    "multiplicative": partial(lr_scheduler.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=2),
    "plateau": partial(lr_scheduler.ReduceLROnPlateau, patience=0),
    "lambda over partial": partial(lr_scheduler.LambdaLR, lr_lambda=partial(warm_up, length=5)),
    "lambda over object": decaying,
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, rates(optimizer, 1), rates(optimizer, 2), 2),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, rates(optimizer, 2), total_steps=12),
    "averaging": lambda optimizer: swa_utils.SWALR(optimizer, rates(optimizer, 0.5), anneal_epochs=4),
    "sequential": sequential,
    "chained": chained,
    "nested": nested,
    "wrapped": Wrapped,
}
