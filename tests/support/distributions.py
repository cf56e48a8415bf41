"""Puts small distributions where `importlib.metadata` finds them."""

ALGORITHM = """
import hookrl

class Mine(hookrl.get_policy("simple_q").algorithm):
    pass
"""


def offer(folder, distribution, entry, source=ALGORITHM, group="algorithms", target="Mine"):
    module = distribution.replace("-", "_")
    (folder / f"{module}.py").write_text(source)
    info = folder / f"{module}-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(f"[hookrl.{group}]\n{entry} = {module}:{target}\n")
