"""The device on which a stage fits probes, erasers and monitors."""

from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext


def fitting_device(ctx: StageContext, model: Model) -> str:
    """The model's device, or the CPU on a machine that lacks it. No weights are loaded.

    Another run's model may fill an accelerator, so this waits until the device is free.
    """
    from trimtab.methods.solvers.devices import if_present

    device = if_present(model.result.device)
    if device != "cpu":
        ctx.admit()
    return device
