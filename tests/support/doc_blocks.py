"""The Python blocks of the README and the docs, sorted by the framework that they need.

`python tests/support/doc_blocks.py FRAMEWORK ...` runs them without pytest, in new folders.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"  # it needs other libraries, and has tests of its own


def blocks_in(text):
    """Yield (framework, code). A block that names none goes with the block before it."""
    framework = "numpy"
    for code in re.findall(r"^```python\n(.*?)^```", text, re.S | re.M):
        if re.search(r"\btf\.|import tensorflow", code):
            framework = "tensorflow"
        elif re.search(r"\bkeras\b", code):
            framework = "keras"
        elif re.search(r"\btorch(vision)?\b|\bnn\.", code):
            framework = "torch"
        yield framework, code


def blocks_of(page):
    return blocks_in(page.read_text(encoding="utf-8"))


def pages_for(*frameworks):
    pages = (page for page in PAGES if page != RECIPES)
    return [page for page in pages if any(kind in frameworks for kind, _ in blocks_of(page))]


def run_page(page, *frameworks):
    """Run the page's blocks in order, in one namespace, as a reader would."""
    namespace = {"__name__": "__main__"}
    for number, (framework, code) in enumerate(blocks_of(page), start=1):
        if framework in frameworks:
            source = Path(f"{page.stem}_block_{number}.py").resolve()  # AutoGraph reads source
            source.write_text(code, encoding="utf-8")
            exec(compile(code, source, "exec"), namespace)


if __name__ == "__main__":
    for page in pages_for(*sys.argv[1:]) or sys.exit(__doc__):
        if page.name == "wide.md":  # it needs transformers
            continue
        print(f"Running {page.name}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            run_page(page, *sys.argv[1:])
