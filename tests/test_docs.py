"""The code in the README, the manual, the main example and the notebooks runs."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bayesopt_optax as bo

REPOSITORY_ROOT = Path(__file__).parents[1]


def extract_python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT))
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    return lambda *args: subprocess.check_output([sys.executable, *args], encoding="utf-8")


@pytest.mark.slow
def test_readme_code_fits_the_data_and_estimates_uncertainty(run_python):
    postconditions = (
        "result.epistemic[1] > 2 * result.epistemic[0], "
        "0.85 < (abs(mean - targets[300:]) < 2 * std).mean() and std.mean() < targets.std()"
    )
    readme_code = extract_python_blocks(REPOSITORY_ROOT / "README.md")
    lines = run_python("-c", f"{readme_code}\nprint({postconditions})").splitlines()
    assert all(line.endswith("[0 1 2 3 4]") for line in lines[:2])
    assert lines[-1] == "True True"


PUBLIC_MODULES = ["estimators", "likelihoods", "metrics", "nnx", "plots"]


def test_manual_has_every_public_module():
    module_names = sorted(path.stem for path in REPOSITORY_ROOT.glob("bayesopt_optax/[a-z]*.py"))
    documented_names = re.findall(
        r"::: bayesopt_optax\.(\w+)", (REPOSITORY_ROOT / "docs/reference.md").read_text("utf-8")
    )
    assert module_names == sorted(documented_names) == PUBLIC_MODULES


@pytest.mark.parametrize("name", ["", *PUBLIC_MODULES])
def test_api_page_lists_every_public_name_with_its_arguments(name):
    module = importlib.import_module(f"bayesopt_optax.{name}") if name else bo
    sections = (REPOSITORY_ROOT / "docs/api.md").read_text("utf-8").split("\n## ")
    module_sections = [
        section
        for section in sections
        if (section.startswith(f"`{name}`") if name else section[0] != "`")
    ]
    documented_signatures = dict(
        re.findall(r"^\| `(\w+)\((.*?)\)` \|", "\n".join(module_sections), re.M)
    )
    assert set(documented_signatures) == set(module.__all__) - set(PUBLIC_MODULES)
    for public_name, arguments in documented_signatures.items():
        if not arguments.endswith("..."):
            documented_arguments = re.findall(r"(?:^|, )\*?(\w+)", arguments)
            signature = inspect.signature(getattr(module, public_name))
            assert documented_arguments == list(signature.parameters), public_name


# For each page, an expression that must be true after its code has run.
POSTCONDITIONS = {
    "diagnostics.md": "report.findings.unlearned and report.ivon['kernel'].init_share > 0.9",
    "estimators.md": (
        "((lower < y[340:]) & (y[340:] < upper)).mean() > 0.8 "
        "and ((low < y[340:]) & (y[340:] < high)).mean() > 0.8"
    ),
    "laplace.md": (
        "abs(result.likelihood.noise_std - 0.1) < 0.02 "
        "and prediction.std[1] > 5 * prediction.std[0] "
        "and result.log_evidence > linear_result.log_evidence + 10"
    ),
    "prediction.md": (
        "bo.metrics.coverage(*result.interval(0.9), y) > 0.8 "
        "and abs(calibration.noise_scale - 0.3) < 0.1 and abs(prediction.mean[0] + 6) < 0.1"
    ),
    "recipes.md": "optimizer.step[...] == 1 and 0 < optax.tree.max(posterior.std) < 0.1",
    "switching.md": "(result.probs.argmax(-1) == y[:5]).all() and (result.epistemic > 0).all()",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p.name for p in sorted(REPOSITORY_ROOT.glob("docs/*.md")) if extract_python_blocks(p)]
)
def test_manual_runs(page, run_python):
    page_code = extract_python_blocks(REPOSITORY_ROOT / "docs" / page)
    code = f"{page_code}\nprint(bool({POSTCONDITIONS[page]}))"
    assert run_python("-c", code).splitlines()[-1] == "True"


@pytest.mark.slow
def test_main_example_learns_digits(run_python):
    accuracies = re.findall(
        r"^\| (?:AdamW|IVON), \w+ \| (\S+) ±",
        run_python(REPOSITORY_ROOT / "examples/uncertainty.py"),
        re.M,
    )
    assert len(accuracies) == 3
    assert min(map(float, accuracies)) > 96
    assert Path("uncertainty.png").stat().st_size > 10_000


@pytest.mark.slow
def test_differential_equation_example_matches_least_squares(run_python):
    output = run_python(REPOSITORY_ROOT / "examples/differential_equation.py")
    std_ratios = re.findall(r"^\| (?:damping|stiffness) .* (\S+) \|$", output, re.M)
    assert 'covariance "low_rank"' in output
    assert list(map(float, std_ratios)) == pytest.approx([1, 1], abs=0.2)


@pytest.mark.slow
def test_tiny_scale_benchmark_reports_every_optimizer(run_python, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # It compiles 8 steps.
    rows = re.findall(
        r"^\| (?:GPT|ResNet) \| .*", run_python("-m", "benchmarks.scale", "--tiny"), re.M
    )
    measurements = [float(cell) for row in rows for cell in row.split("|")[3:-1]]
    assert len(measurements) == 2 * 4 * 4
    assert all(0 < value < 1000 for value in measurements)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [path.name for path in sorted(REPOSITORY_ROOT.glob("notebooks/*.ipynb"))]
)
def test_notebook_runs_and_outputs_a_figure(name, run_python, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook_path = REPOSITORY_ROOT / "notebooks" / name
    output_path = Path("result.ipynb").resolve()
    run_python(
        "-c",
        "from nbclient.cli import main; main()",
        notebook_path,
        "--output",
        output_path,
        "--timeout=180",
    )
    assert "image/png" in output_path.read_text("utf-8")
    assert notebook_path.stat().st_size < 500_000
