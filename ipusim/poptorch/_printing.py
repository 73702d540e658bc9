"""A module's `repr` that shows where its blocks begin."""

import textwrap

import torch


def module_repr(m: torch.nn.Module) -> str:
    """As torch prints a module, with each forward pre-hook in front of the module that has it."""
    head = " ".join([*map(repr, m._forward_pre_hooks.values()), m._get_name()])
    own = m.extra_repr().splitlines()
    children = [
        f"({name}): {None if child is None else module_repr(child)}"
        for name, child in m._modules.items()
    ]
    if len(own) <= 1 and not children:
        return f"{head}({''.join(own)})"
    body = textwrap.indent("\n".join(own + children), "  ")
    return f"{head}(\n{body}\n)"
