"""A Griffe extension that renders `Example:` and `References:`, and documents forwarded settings and metrics."""

import inspect
import re
import textwrap

import griffe


def as_list(references):
    """One item for each reference. A reference ends at a blank line, or at a full stop that ends a line.

    Where continuation lines are indented, as under `Args:`, every line that is not indented starts a reference.
    """
    if references.startswith(("- ", "* ")):
        return references
    has_hanging_indent = "\n " in references
    entries = re.split(r"\n+(?=\S)" if has_hanging_indent else r"\n\n+|(?<=\.)\n", references)
    return "\n".join(f"- {' '.join(entry.split())}" for entry in entries)


def render_references(section):
    return f"**References:**\n\n{as_list(textwrap.dedent(section[1]).strip())}\n\n"


def forwarded_from(function):
    """The function named in its `takes_settings_of`, if it has that decorator."""
    for decorator in function.decorators:
        if decorator.callable_path.endswith(".takes_settings_of"):
            return function.modules_collection[decorator.value.arguments[0].canonical_path]
    return None


def find_parameter(function, name):
    return function.parameters[name] if name in function.parameters else find_parameter(forwarded_from(function), name)


def is_metric_instance(obj):
    is_public_constant = obj.is_attribute and obj.parent.is_module and not obj.name.startswith("_")
    return is_public_constant and obj.path.startswith("jaxens.metrics.") and isinstance(obj.value, griffe.ExprCall)


class Sections(griffe.Extension):
    def on_object(self, *, obj, **_):
        if is_metric_instance(obj):
            # Its class, which is private, has the docstring.
            obj.docstring = griffe.Docstring(inspect.getdoc(griffe.dynamic_import(obj.path)), parent=obj)
            obj.value, obj.annotation = None, "Metric"
        if obj.docstring is None:
            return
        if obj.is_function and forwarded_from(obj) is not None:
            # The source says only `**settings`. The imported function has them all, in its signature and its docstring.
            imported = griffe.dynamic_import(obj.path)
            obj.docstring.value = inspect.getdoc(imported)
            names = inspect.signature(imported).parameters
            obj.parameters = griffe.Parameters(*(find_parameter(obj, name) for name in names))
        # Griffe recognises doctests only under the plural heading.
        text = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)
        obj.docstring.value = re.sub(r"^References?:\n((?: .*\n?|\n)+)", render_references, text, flags=re.MULTILINE)
