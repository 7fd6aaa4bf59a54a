"""Replaces the call of a plain module by the steps that it stands for."""

from hodsl.ir.rules import Apply, Const, Define, Expr, Fetch, Invoke, Load, Lookup, Moments, Project
from hodsl.ir.terms import Shape
from hodsl.passes.draft import NO_INDEX, Draft
from hodsl.passes.layers import Layer


def open_modules(draft: Draft) -> None:
    for step in draft.begin():
        if not isinstance(step, Invoke) or not (shapes := _shapes(draft, step)):
            draft.add(step)
        elif draft.count(step.rows) * max(_width(shape) for shape in shapes) < draft.model.rates.open_from:
            draft.add(step, shapes[-1])
        else:
            _open(draft, step, shapes)


def _width(shape: Shape) -> int:
    return shape[-1] if shape else 1


def _shapes(draft: Draft, step: Invoke) -> list[Shape] | None:
    """Of the argument and after each layer. None unless they fit: then the module is called, and fails as it would."""
    layers = draft.layers.get(step.function)
    if not layers or step.messages or len(step.arguments) != 1 or step.arguments[0] not in draft.features:
        return None
    shape, dtype = draft.features[step.arguments[0]]
    if dtype.is_floating_point == (layers[0].kind == "embedding"):
        return None
    shapes = [shape]
    for position, layer in enumerate(layers):
        if layer.kind == "embedding":
            fits, shape = not position, (*shape, layer.widths[1])
        elif layer.kind == "linear":
            fits, shape = shape[-1:] == layer.widths[1:], (*shape[:-1], layer.widths[0])
        else:
            fits = not layer.widths or layer.widths == (shape if layer.kind == "batch_norm" else shape[-1:])
        if not fits or 0 in shape or 0 in layer.widths:
            return None
        shapes.append(shape)
    return shapes


def _open(draft: Draft, step: Invoke, shapes: list[Shape]) -> None:
    layers, rows, span = draft.layers[step.function], step.rows, step.span

    def fetch(layer: Layer, *attribute: str, as_row: bool = False) -> str:
        # Names reach comments in generated code, and a submodule's may hold a line end.
        name = ".".join([step.function, *(repr(part)[1:-1] for part in layer.path), *attribute])
        if not draft.maker(name):
            found = Fetch(name, NO_INDEX, span, (step.function,), (*layer.path, *attribute), as_row)
            draft.add(found, (layer.widths if attribute == ("weight",) else layer.widths[:1]) if attribute else None)
        return name

    def row(layer: Layer, attribute: str) -> Expr:
        return Load(fetch(layer, attribute, as_row=True), NO_INDEX)

    def apply(operator: str, *arguments: Expr) -> Expr:
        return Apply(operator, arguments, span)

    def normalised(layer: Layer, value: Expr) -> Expr:
        epsilon = Const(layer.numbers[0])
        if layer.kind == "layer_norm":
            value = apply("standardised", value, epsilon)
            return apply("mul", value, row(layer, "weight")) if "weight" in layer.tensors else value
        if "running_mean" in layer.tensors:
            mean, variance = row(layer, "running_mean"), row(layer, "running_var")
        else:
            value = Load(draft.stored(value, rows, span), rows)
            moments = Moments(draft.temporary(), NO_INDEX, span, (_module(layer), value.name), rows)
            draft.add(moments)
            draft.features |= dict.fromkeys(moments.outputs, (layer.widths, draft.floating))
            mean, variance = (Load(name, NO_INDEX) for name in moments.outputs[:2])
        weight = row(layer, "weight") if "weight" in layer.tensors else Const(1.0)
        scale = apply("div", weight, apply("sqrt", apply("add", variance, epsilon)))
        return apply("mul", apply("sub", value, mean), scale)

    def _module(layer: Layer) -> str:
        return fetch(layer) if layer.path else step.function

    value: Expr = Load(step.arguments[0], rows)
    for layer, shape in zip(layers, shapes[1:]):
        if layer.kind in ("layer_norm", "batch_norm"):
            value = normalised(layer, value)
            value = apply("add", value, row(layer, "bias")) if "bias" in layer.tensors else value
        elif layer.kind in ("linear", "embedding", "dropout"):
            source, name = draft.stored(value, rows, span), draft.temporary()
            if layer.kind == "dropout":
                value = draft.add(Invoke(name, rows, span, _module(layer), (source,)), shape)
            elif layer.kind == "embedding":
                value = draft.add(Lookup(name, rows, span, (fetch(layer, "weight"), source)), shape)
            else:
                bias = [fetch(layer, "bias", as_row=True)] if "bias" in layer.tensors else []
                value = draft.add(Project(name, rows, span, (fetch(layer, "weight"), source, *bias), (0,)), shape)
        else:
            value = apply(layer.kind, value, *map(Const, layer.numbers))
    if isinstance(value, Load):
        draft.rename_last(step.name)
    else:
        draft.add(Define(step.name, rows, span, value))
    draft.report(span, f"{step.function} is seen into: {', '.join(layer.kind.replace('_', ' ') for layer in layers)}")
