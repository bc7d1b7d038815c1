"""The documentation's code, the examples and the benchmarks run."""

import inspect
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxens as je

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
PUBLIC_MODULES = je, je.losses, je.metrics, je.sampling, je.explain, je.plot, je.sklearn


@pytest.fixture
def run(monkeypatch, capsys):
    """Run a script as the main program, and give what it printed."""

    def run(script, *arguments):
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text, re.MULTILINE)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
    assert "je" in names


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    names = [name for module in PUBLIC_MODULES for name in module.__all__]
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []


def test_the_site_has_a_reference_page_for_every_public_module():
    exported = [getattr(je, name) for name in je.__all__]
    modules = {module.__name__ for module in (*PUBLIC_MODULES, *filter(inspect.ismodule, exported))}
    assert set(re.findall(r"api/([\w.]+)\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))) == modules


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocs", reason="needs the docs extra, which `make docs` installs")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder], cwd=ROOT, check=True)
    return folder


@pytest.mark.parametrize("module", PUBLIC_MODULES, ids=lambda module: module.__name__)
def test_the_generated_reference_has_every_public_name_with_its_signature(site, module):
    page = (site / f"api/{module.__name__}.html").read_text("utf-8")
    entries = dict(re.findall(r'<h2 id="([\w.]+)"(.*?)(?=<h2 |</article>)', page, re.DOTALL))
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        entry = entries[f"{module.__name__}.{name}"]
        if isinstance(value, je.metrics.Metric):
            assert " ".join(value.__doc__.split()[:4]) in entry, name
        if inspect.isfunction(value):
            signature = re.search(r"doc-signature.*?</pre>", entry, re.DOTALL)[0]
            parameters = inspect.signature(value).parameters.values()
            named = {parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD}
            assert named <= set(re.findall(r">(\w+)<", signature)), name
    assert "<blockquote>" not in page, "a doctest was read as a Markdown quotation"


def test_the_site_loads_nothing_from_other_hosts(site):
    for page in site.rglob("*.html"):
        assert re.findall(r'<(?:script|link|img|iframe)\b[^>]*"(?:https?:)?//[^>]*>', page.read_text("utf-8")) == []


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target, heading in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_demos_models_beat_the_mean(run, tmp_path):
    table = run("examples/quickstart.py", tmp_path / "curves.png")
    mean, *models = numbers(r"^\D+ (\d+\.\d)", table)
    assert len(models) == 3
    assert max(models) < 0.9 * mean
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_custom_loss_example_stocks_the_right_quantile(run):
    report = run("examples/custom_loss.py")
    constant, *others = numbers(r"cost (\S+),", report)
    np.testing.assert_allclose(numbers(r"met (\d+)%", report), [80] * 3, atol=3)
    assert max(others) < 0.85 * constant


def test_the_stack_example_is_as_good_as_its_best_member(run):
    *members, stack = numbers(r"(\d+\.\d)$", run("examples/stack.py"))
    assert len(members) == 3
    assert stack < 1.02 * min(members)


@pytest.mark.parametrize("script", ["adaboost_rounds", "oblique_boundary"])
def test_a_plotting_example_ends_with_far_fewer_mistakes(run, tmp_path, script):
    errors = numbers(r"(\S+)% wrong", run(f"examples/{script}.py", tmp_path / "plot.png"))
    assert errors[-1] < errors[0] / 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_sweep_example_prefers_a_middling_setting(run):
    best, worst = numbers(r"error (\S+)", run("examples/sweep.py", 8))
    assert best < 0.9 * worst


def test_the_corrupted_rows_example_finds_them(run):
    assert numbers(r"AUC (\S+)", run("examples/corrupted_rows.py"))[0] >= 0.8


@pytest.mark.parametrize("script", ["tune_leaves", "tune_stack"])
def test_an_example_that_tunes_by_gradient_improves_on_fresh_rows(run, script):
    before, after = numbers(r"error (\S+)", run(f"examples/{script}.py"))
    assert after < 0.9 * before


def test_the_optimisation_example_beats_random_search(run):
    guided, random = numbers(r"found (\S+)", run("examples/bayesian_optimisation.py"))
    assert guided < random / 2


def test_the_model_based_loop_learns_the_dynamics_and_the_reward(run):
    report = run("examples/model_based_loop.py")
    for quantity in "dynamics error", "reward error", "distance":
        first, *_, last = numbers(rf"{quantity} (\S+?),?(?: |$)", report)
        assert last < first / 3, quantity


def test_the_causal_forest_recovers_the_effect_despite_confounding(run):
    report = run("examples/causal_forest.py")
    truth, naive, estimate = numbers(r"average effect (\S+)", report)
    assert abs(estimate - truth) < 0.1 < 0.4 < abs(naive - truth)
    constant, plain, honest = numbers(r"error (\S+)", report)
    assert honest < plain and honest < constant / 2


def test_the_coverage_benchmark_runs(run):
    report = run("benchmarks/mean_coverage.py", "--repeats", 3, "--only", "bagged linear")
    assert 70 < numbers(r"(\d+)%", report)[-2] <= 100


def test_the_survival_example_ranks_better_than_chance(run):
    assert min(numbers(r"concordance (\S+)", run("examples/survival.py"))) > 0.7


def test_the_claims_example_recovers_the_rates_and_reloads_them(run, tmp_path):
    report = run("examples/claims.py", tmp_path)
    constant, model, truth = numbers(r"deviance (\S+)", report)
    assert model - truth < 0.25 * (constant - truth)
    assert "never rises with age: True" in report and "same after loading: True" in report
    assert (tmp_path / "claims.png").read_bytes().startswith(b"\x89PNG")


def test_the_text_example_reads_the_reviews(run):
    without, with_text = numbers(r"accuracy (\S+)", run("examples/free_text.py"))
    assert with_text > without + 0.15


def test_the_one_shot_example_runs_on_made_up_characters(run, tmp_path):
    rng = np.random.default_rng(0)
    shapes = np.kron(rng.random((6, 7, 7)) < 0.5, np.ones((15, 15), bool))

    def draw(archive, name, character):
        with archive.open(name, "w") as file:
            Image.fromarray(shapes[character] ^ (rng.random((105, 105)) < 0.1)).save(file, "png")

    with zipfile.ZipFile(tmp_path / "images_background_small1.zip", "w") as archive:
        for number in range(6):
            draw(archive, f"alphabet/character{number % 3}/{number}.png", number % 3)
    with zipfile.ZipFile(tmp_path / "all_runs.zip", "w") as archive:
        archive.writestr("run/class_labels.txt", "".join(f"run/item{c}.png run/class{c}.png\n" for c in (4, 5, 3)))
        for number in range(6):
            draw(archive, f"run/{'item' if number < 3 else 'class'}{3 + number % 3}.png", 3 + number % 3)
    assert numbers(r"(\S+)%", run("examples/one_shot.py", "--data", tmp_path, "--episodes", 2)) == [100] * 3


def test_the_accuracy_benchmark_reads_a_table_with_text_and_missing_values(run, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"carat": rng.random(200).round(1), "cut": rng.choice(["fair", "good", None], 200)})
    frame.assign(target=frame.carat + (frame.cut == "good") + rng.normal(0, 0.3, 200)).to_csv(
        tmp_path / "diamonds.csv.gz", index=False
    )
    report = run("benchmarks/accuracy.py", "--data", tmp_path, "--sets", "diamonds", "--seeds", "1", "--only", "equal")
    ratios = numbers(r"^\| mean .* (\S+) \|$", report)
    np.testing.assert_allclose(ratios, [1, 1], atol=0.15)


@pytest.mark.parametrize("name", ["Rotate", "Dart"])
def test_a_worked_example_is_under_30_lines_of_public_names(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    (example,) = [block for block in blocks if f"class {name}(" in block]
    assert len(example.splitlines()) < 30
    assert not re.search(r"\._|import", example)


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`([\w/]+/[\w.]*)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    folders = ROOT, ROOT / "jaxens", ROOT / "jaxens/trees"
    assert paths and [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
