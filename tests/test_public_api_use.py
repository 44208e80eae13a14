"""The commands and the adapters use only the public API, as a user's program would."""

import ast
from pathlib import Path

import apex_replay
import apex_replay_adapters
import apex_replay_cli
import apex_replay_server


def test_the_commands_and_adapters_use_only_what_is_public():
    """The contracts of imports in pyproject.toml keep them out of the packages' modules."""
    packages = {
        "apex_replay": apex_replay,
        "ar": apex_replay,
        "apex_replay_server": apex_replay_server,
    }
    used, private = set(), []
    folders = (Path(each.__file__).parent for each in (apex_replay_adapters, apex_replay_cli))
    for file in (file for folder in folders for file in folder.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module in packages:
                used |= {(node.module, name.name) for name in node.names}
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                used |= {(owner, node.attr)} if owner in packages else set()
                is_own = owner in ("self", "cls", "os", "buffer", "super()") or node.attr in (
                    "_asdict",
                    "_fields",
                    "_new_unsafe",  # TensorDict's
                    "_replace",
                )
                if node.attr.startswith("_") and not node.attr.endswith("__") and not is_own:
                    private.append(f"{file.name}: {owner}.{node.attr}")
    assert len(used) > 10
    assert private + [name for owner, name in used if name not in packages[owner].__all__] == []
