"""The public Python interface as plain data, and what a later one has lost of it."""

import ast
import enum
import inspect
import textwrap
import typing
from importlib import import_module

MODULES = (
    "clinfer",
    "clinfer.compat.litert",
    "clinfer.compat.onnxruntime",
    "clinfer.compat.onnxruntime.capi",
    "clinfer.compat.onnxruntime.capi.onnxruntime_pybind11_state",
    "clinfer.onnx_backend",
    "clinfer.opencl",
    "clinfer.ray",
    "clinfer.tuning",
)
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    """From each dotted name to its parameters, as `KIND name=default`; or to its values or bases; or to nothing."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found |= entries(f"{module.__name__}.{name}", getattr(module, name))
    return found


def entries(name, value):
    if inspect.isclass(value):
        return _class_entries(name, value)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {name: {"parameters": _parameters(value)}}
    if isinstance(value, enum.Enum):
        return {name: {"values": [value.value]}}
    values = typing.get_args(value) or (value if isinstance(value, tuple) else ())
    return {name: {"values": list(values)} if values and all(isinstance(each, str) for each in values) else {}}


def _class_entries(name, kind):
    ours = [each for each in kind.__mro__ if each.__module__.split(".")[0] == kind.__module__.split(".")[0]]
    found = {name: {}}
    if issubclass(kind, BaseException | tuple):
        found[name]["bases"] = [each.__name__ for each in kind.__mro__[1:-1] if not each.__name__.startswith("_")]
    made_here = any({"__init__", "__new__"} & vars(each).keys() for each in ours)
    if made_here and not issubclass(kind, enum.Enum) and typing.Protocol not in kind.__bases__:
        found[name]["parameters"] = _parameters(kind)
    members = {member for each in ours for member in (*vars(each), *inspect.get_annotations(each), *_assigned(each))}
    for member in sorted(members):
        if not member.startswith("_") or member in PROTOCOLS:
            value = getattr(kind, member, None)
            found |= entries(f"{name}.{member}", None if inspect.isclass(value) else value)
    return found


def _assigned(kind):
    """The attributes that a class's methods set on `self`."""
    methods = [each for each in vars(kind).values() if inspect.isfunction(each)]
    sources = [inspect.getsource(each) for each in methods if inspect.unwrap(each).__code__.co_filename.endswith(".py")]
    return [
        node.attr
        for source in sources
        for node in ast.walk(ast.parse(textwrap.dedent(source)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    ]


def _parameters(function):
    def spelt(each):
        name = "" if each.kind.name.startswith("VAR_") else each.name
        default = "a function" if inspect.isfunction(each.default) else repr(each.default)
        return f"{each.kind.name} {name}".strip() + ("" if each.default is each.empty else f"={default}")

    return [spelt(each) for each in inspect.signature(function).parameters.values()]


def breaks(released, now):
    """What a program written against `released` would stumble over."""
    found = []
    for name, old in released.items():
        if name not in now:
            found.append(f"{name} is gone")
            continue
        for part in ("bases", "values"):
            found += [f"{name} lost {each!r}" for each in old.get(part, []) if each not in now[name].get(part, [])]
        if "parameters" in old:
            found += [f"{name}: {each}" for each in _broken_calls(old["parameters"], now[name].get("parameters", []))]
    return found


def _broken_calls(old, new):
    def parsed(parameters):
        parts = [(*head.partition(" ")[::2], default) for head, _, default in (p.partition("=") for p in parameters)]
        return {name or kind: (kind, default) for kind, name, default in parts}

    def by_position(parameters):
        return [name for name, (kind, _) in parameters.items() if kind in (*POSITIONAL, "VAR_POSITIONAL")]

    old, new = parsed(old), parsed(new)
    if by_position(new)[: len(by_position(old))] != by_position(old):
        yield f"the order was {by_position(old)}"
    for name, (kind, default) in old.items():
        if name not in new or new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is no longer {kind}"
        elif default and new[name][1] != default:
            yield f"the default of {name} was {default}"
    for name, (kind, default) in new.items():
        if name not in old and not default and not kind.startswith("VAR_"):
            yield f"the new {name} needs a default"
