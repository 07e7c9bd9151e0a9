"""Runs transformers' common model tests on stock and tapered Llama, and lists each test that only the stock passes.

They come from the installed version's source distribution: `python scripts/common_tests.py [pytest options]`.
"""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

# The common tests import these mixins, which the distribution leaves out. Their tests therefore run for neither model.
ABSENT = {"generation/test_utils.py": "GenerationTesterMixin", "exporters/test_export.py": "ExportTesterMixin"}
# It wants a warning that `past_key_values` is deprecated. A tapered model keeps that name after transformers drops it.
DIFFERENT = {"test_bc_cache_name_forward"}


def fetch_tests(work: Path) -> Path:
    download = ["download", "-q", "--no-deps", "--no-binary", "transformers", "-d", str(work)]
    subprocess.run([sys.executable, "-m", "pip", *download, f"transformers=={version('transformers')}"], check=True)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extractall(work, [member for member in archive if "/tests/" in member.name], filter="data")
    tests = next(work.glob("*/tests"))
    for file, mixin in ABSENT.items():
        (tests / file).parent.mkdir(exist_ok=True)
        (tests / file).write_text(f"class {mixin}: ...\n")
    (tests / "__init__.py").touch()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-t", tests.parent, "parameterized"], check=True)
    return tests


def read_outcomes(report: Path) -> dict[str, dict[str, str]]:
    outcomes: dict[str, dict[str, str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        outcome = next((child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed")
        outcomes.setdefault(case.attrib["classname"].rpartition(".")[2], {})[case.attrib["name"]] = outcome
    return outcomes


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        tests, report = fetch_tests(Path(folder)), Path(folder, "report.xml")
        cases = shutil.copy(Path(__file__).with_name("common_cases.py"), tests / "test_cases.py")
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", cases, *sys.argv[1:]]
        subprocess.run(pytest, cwd=tests.parent, check=False)
        outcomes = read_outcomes(report)
    for model, results in outcomes.items():
        print(model, dict(Counter(results.values())))
    stock, ours = outcomes["TestStock"], outcomes["TestTapered"]
    behind = [name for name in stock.keys() - DIFFERENT if ours[name] not in ("passed", stock[name])]
    print("Worse than the stock model:", ", ".join(behind) or "none")
    return bool(behind)


if __name__ == "__main__":
    sys.exit(main())
