import ast
from collections import defaultdict
from pathlib import Path

import npu_forward


def test_no_two_public_classes_or_types_have_one_name():
    places, root = defaultdict(list), Path(npu_forward.__file__).parent
    for path in root.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef | ast.TypeAlias):
                name = node.name if isinstance(node, ast.ClassDef) else node.name.id
                places[name].append(str(path.relative_to(root)))
    assert {name: paths for name, paths in places.items() if len(paths) > 1 and not name.startswith("_")} == {}
