"""The manual stays complete."""

import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import maskwright
from maskwright.foreign.commands.tools import all_tools

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_troubleshooting_lists_every_code():
    source = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    used = set(re.findall(r'\b(?:Finding|Divergence|InputError|MaskwrightError|Stopped)\(\s*"([a-z\d-]+)"', source))
    used |= {
        "write-failed",
        "bad-model",
        "bad-tokenizer",
        "text-column",
        "label-column",
        "bucket",
        "clock",
        "unshared-folder",
        "zero-loss",
        "crashed",
    }  # these are computed
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert set(re.findall("`(.*?)`", "".join(first_cells))) == used


def test_the_reference_has_every_setting_and_result_field():
    reference = (ROOT / "docs/reference.md").read_text()
    assert runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]() == reference
    results = [value for name in maskwright.__all__ if dataclasses.is_dataclass(value := getattr(maskwright, name))]
    assert not [
        field.name for result in results for field in dataclasses.fields(result) if f"`{field.name}`" not in reference
    ]


def test_the_source_paths_that_the_manual_names_exist():
    named = {path for page in PAGES for path in re.findall(r"[`\s]([\w/.-]+\.py)[`\s]", page.read_text())}
    named -= {tool.example for tool in all_tools()}  # other trainers' scripts
    named |= set(re.findall(r"`([\w/.]+/[\w.]*)`", (ROOT / "docs/contributing.md").read_text()))
    places = (ROOT, ROOT / "src/maskwright", ROOT / "benchmarks")
    assert "training/step.py" in named
    assert not [path for path in named if not any((place / path).exists() for place in places)]


def test_the_layout_names_every_package():
    page = (ROOT / "docs/contributing.md").read_text()
    packages = {path.parent.name for path in ROOT.glob("src/maskwright/*/__init__.py")}
    assert packages <= set(re.findall(r"`(\w+)/`", page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
