"""Gets the argument `stoker_step` past blocks that do not pass extra arguments on."""

from torch import nn

from ..model_info.cached_layers import mixers_of


def propagate_context(model: nn.Module) -> None:
    """Attention modules and mixers get the step of the model's call that is under way."""
    context: dict[str, object] = {}

    def take(_: nn.Module, __: object, options: dict[str, object]) -> None:
        context.update({name: options[name] for name in options.keys() & {"stoker_step"}})

    model.register_forward_pre_hook(take, with_kwargs=True)
    model.register_forward_hook(lambda *_: context.clear(), always_call=True)
    attending = (module for module in model.modules() if getattr(module, "is_causal", False))
    for module in (*attending, *mixers_of(model).values()):
        module.register_forward_pre_hook(
            lambda _, arguments, options: (arguments, options | context), with_kwargs=True
        )
