"""Compiling a list of nodes to Python code, which runs far faster than interpreting them."""

from collections.abc import Callable, Sequence
from typing import Any

from loftnn.graph.nodes import Node, nodes_in


def generate(
    arguments: Sequence[Node], body: Sequence[Node], results: Sequence[Any], swappable: set[Any]
) -> Callable[..., list[Any]]:
    """Compiles `body` into `function(values, swap)`, which returns the values of `results`.

    `values` is a list with a value for each of `arguments`, and the function empties it. An
    operation in `swappable` runs as `swap(operation, *args)`.
    """
    names = {node: f"v{number}" for number, node in enumerate([*arguments, *body])}
    scope: dict[str, Any] = {}

    def text(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(text, value))}]"
        name = f"c{len(scope)}"  # no text of the model's becomes code
        scope[name] = value
        return name

    last_user = {used: node for node in body for used in (node, *node.inputs())}
    kept = set(nodes_in(list(results)))
    lines = ["def run(values, swap):", f" {text(list(arguments))} = values", " values.clear()"]
    regions: Any = ()
    for node in body:
        if node.regions and node.regions != regions:
            entered = (f"{text(enter)}(*{text(args)})" for enter, args in node.regions)
            lines.append(f" with {', '.join(entered)}:")
        regions, indent = node.regions, "  " if node.regions else " "
        given = [*map(text, node.args), *(f"{key}={text(v)}" for key, v in node.kwargs.items())]
        if node.target in swappable:
            call = f"swap({', '.join([text(node.target), *given])})"
        else:
            call = f"{text(node.target)}({', '.join(given)})"
        lines.append(f"{indent}{names[node]} = {call}")
        touched = dict.fromkeys((node, *node.inputs()))
        if done := [
            names[used] for used in touched if last_user[used] is node and used not in kept
        ]:
            lines.append(f"{indent}del {', '.join(done)}")
    lines.append(f" return {text(list(results))}")
    exec(compile("\n".join(lines), "<loftnn stage>", "exec"), scope)
    run: Callable[..., list[Any]] = scope["run"]
    return run
