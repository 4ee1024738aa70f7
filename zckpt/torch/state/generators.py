"""torch's global generators: the CPU's, and that of the accelerator's current device."""

from types import ModuleType
from typing import Any

import torch


def generator_states() -> dict[str, bytes]:
    """The CPU's state as "torch", and a device's under its type, such as "cuda", once the process has used it."""
    states = {"torch": torch.get_rng_state()}
    for kind, module in _device_modules().items():
        is_in_use = getattr(module, "is_initialized", module.is_available)  # MPS has no step that initializes it
        if is_in_use():
            states[kind] = module.get_rng_state()
    return {kind: state.numpy().tobytes() for kind, state in states.items()}


def set_generator_states(states: dict[str, Any]) -> None:
    """Set those that were saved. The state for a type of device that this machine lacks is passed over."""
    if "torch" in states:
        torch.set_rng_state(_as_tensor(states["torch"]))
    for kind, module in _device_modules().items():
        if kind in states and module.is_available():
            # This initializes the device. Otherwise torch would put our state off until then, and afterwards
            # apply an earlier `manual_seed` over it.
            module.get_rng_state()
            module.set_rng_state(_as_tensor(states[kind]))


def _device_modules() -> dict[str, ModuleType]:
    """CUDA's is always among them: importing a plug-in for another device makes that one the accelerator."""
    modules: dict[str, ModuleType] = {"cuda": torch.cuda}
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        module = getattr(torch, accelerator.type, None)
        if module is not None and hasattr(module, "get_rng_state"):
            modules[accelerator.type] = module
    return modules


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
