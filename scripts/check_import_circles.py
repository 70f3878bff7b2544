"""Fails if any modules of a package import each other in a circle.

    python scripts/check_import_circles.py rl_engine

Imports inside functions and under `TYPE_CHECKING` count. import-linter's own contracts compare
whole packages with their siblings, so they miss a module that imports its package's `__init__`.
"""

import sys
from pathlib import Path

import grimp

MOST_SHOWN = 20


def find_circles(graph: grimp.ImportGraph) -> list[tuple[str, ...]]:
    """The shortest circle through each import that is part of one, shortest first."""
    circles: dict[frozenset[str], tuple[str, ...]] = {}
    for importer in sorted(graph.modules):
        for imported in sorted(graph.find_modules_directly_imported_by(importer) - {importer}):
            if way_back := graph.find_shortest_chain(imported, importer):
                circles.setdefault(frozenset(way_back), (importer, *way_back[:-1]))
    return sorted(circles.values(), key=len)


def describe(graph: grimp.ImportGraph, circle: tuple[str, ...]) -> str:
    """One line for each import of the circle, with its line number."""
    lines = []
    for importer, imported in zip(circle, circle[1:] + circle[:1], strict=True):
        details = graph.get_import_details(importer=importer, imported=imported)
        lines.append(f"{importer}:{details[0]['line_number']} imports {imported}")
    return "\n".join(lines)


def main(package: str) -> int:
    sys.path.insert(0, str(Path.cwd()))
    graph = grimp.build_graph(package, cache_dir=None)
    circles = find_circles(graph)
    for circle in circles[:MOST_SHOWN]:
        print(describe(graph, circle), end="\n\n")
    print(f"Import circles among the {len(graph.modules)} modules of {package}: {len(circles)}")
    return 1 if circles else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
