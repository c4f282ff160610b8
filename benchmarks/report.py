"""Formats result tables, prints them, and writes them into the documentation."""

import argparse
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns an argument parser with `description` and the `--write` flag of all benchmarks."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--write", action="store_true", help="replace the result tables in docs/")
    return parser


def format_mean_std(values: ArrayLike, decimals: int) -> str:
    """Returns "mean ± sample standard deviation" of `values`, with `decimals` decimal places."""
    return f"{np.mean(values):.{decimals}f} ± {np.std(values, ddof=1):.{decimals}f}"


def format_mean_sem(values: ArrayLike, decimals: int) -> str:
    """Returns "mean ± standard error" of `values`, with `decimals` decimal places."""
    standard_error = np.std(values, ddof=1) / np.size(values) ** 0.5
    return f"{np.mean(values):.{decimals}f} ± {standard_error:.{decimals}f}"


def format_numbers(values: Iterable[float | None]) -> str:
    """Returns `values` as a comma-separated list. None is formatted as "default"."""
    return ", ".join("default" if value is None else f"{value:g}" for value in values)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table with the column names in `header` and the cells in `rows`."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish_table(marker: str, table: str, write: bool) -> None:
    """Prints `table` under the title `marker`. If `write` is true, also writes it into docs/."""
    print(f"\n{marker}\n{table}\n", flush=True)
    if write:
        _replace_docs_table(marker, table)


def _replace_docs_table(marker: str, table: str) -> None:
    """Replaces the text between `<!-- marker -->` and `<!-- end -->` in docs/ with `table`."""
    pattern = re.compile(rf"(<!-- {marker} -->\n).*?(<!-- end -->)", re.DOTALL)
    (page_path,) = (
        path for path in DOCS_DIRECTORY.glob("*.md") if pattern.search(path.read_text("utf-8"))
    )
    old_text = page_path.read_text("utf-8")
    new_text = pattern.sub(lambda match: f"{match[1]}\n{table}\n\n{match[2]}", old_text)
    page_path.write_text(new_text, "utf-8")
