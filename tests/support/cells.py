"""Running the cells of a notebook, or the blocks of a page, in this process."""

import ast
import linecache


def run_cells(cells, label):
    """Run them in one namespace. Return it, and the value that each would show in a notebook."""
    namespace, shown = {"__name__": "__main__"}, []
    for number, source in enumerate(cells, 1):
        name = f"<{label}, cell {number}>"
        # Tracebacks and TensorFlow's autograph both look for the source there.
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        tree = ast.parse(source, name)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, name, "exec"), namespace)
        if last:
            shown.append(eval(compile(ast.Expression(last.value), name, "eval"), namespace))
    return namespace, shown
