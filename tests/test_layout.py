import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tapered"
# The table in docs/internals.md. A part may import its own row and those before it.
ROWS = [
    {"configuration", "modeling", "families", "layers", "dwa", "lens", "telescopic", "rwkv", "errors"},
    {"schedules", "tapering", "registration", "devices", "progress"},
    {"checkpoint", "data"},
    {"inference"},
    {"training"},
    {"conversion"},
    {"analysis"},
    {"cli"},
]
ROW_OF = {part: index for index, row in enumerate(ROWS) for part in row}


@pytest.mark.parametrize("part", sorted(path.stem for path in PACKAGE.glob("[a-z]*") if path.suffix != ".typed"))
def test_imports_run_one_way(part):
    imported = set()
    for file in (*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")):
        levels_to_package = len(file.relative_to(PACKAGE).parts)
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == levels_to_package and node.module:
                imported.add(node.module.partition(".")[0])
    assert {other for other in imported if ROW_OF[other] > ROW_OF[part]} == set()
