"""Every public function says what it takes and what it gives."""

import inspect
import re

import pytest

import jaxens as je

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (je, je.losses, je.metrics, je.sampling, je.explain, je.plot, je.sklearn)
    for name in module.__all__
}
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]
CLASSES = [name for name, value in PUBLIC.items() if inspect.isclass(value)]


def section(value, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", (inspect.getdoc(value) or "") + "\n", re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS)
def test_args_describes_each_parameter_in_order(name):
    described = re.findall(r"^    \*{0,2}(\w+): \S", section(PUBLIC[name], "Args"), re.MULTILINE)
    assert described == list(inspect.signature(PUBLIC[name]).parameters)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_returns_describes_the_result_and_gives_the_shapes_of_arrays(name):
    returns, annotation = section(PUBLIC[name], "Returns"), inspect.signature(PUBLIC[name]).return_annotation
    assert returns.strip() or annotation is None
    # `Any` stands for a NumPy or a JAX array everywhere but in `static`, which gives a dataclass field.
    if re.search(r"\b(Any|Array|ndarray)\b", str(annotation)) and name != "jaxens.static":
        assert re.search(r"`\([^`]*\)`|\bscalar\b", returns)


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_documents_its_own_public_methods(name):
    cls = PUBLIC[name]
    methods = [each for each, value in vars(cls).items() if inspect.isfunction(value) or isinstance(value, property)]
    assert cls.__doc__
    assert [each for each in methods if not each.startswith("_") and not inspect.getdoc(getattr(cls, each))] == []
