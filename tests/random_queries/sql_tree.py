"""SQL as a tree, so that a query can be made smaller without being parsed."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Sql:
    kind: str
    """`query`, `expression`, `list`, or `item` for a column of a select list."""
    parts: tuple
    """Text and trees. The last part of an item is its name."""

    def __str__(self):
        return (", " if self.kind == "list" else "").join(map(str, self.parts))

    def __repr__(self):
        return repr(str(self))


def _fill(kind, template, parts):
    first, *others = template.split("{}")
    return Sql(kind, (first, *(each for pair in zip(parts, others, strict=True) for each in pair)))


def query(template, *parts):
    return _fill("query", template, parts)


def expression(template, *parts):
    return _fill("expression", template, parts)


def listed(parts):
    return Sql("list", tuple(parts))


def item(name, value=None):
    return Sql("item", (name,) if value is None else (value, " AS ", name))


def substituted(tree, old, new):
    if tree == old:
        return new
    if isinstance(tree, str):
        return tree
    return replace(tree, parts=tuple(substituted(part, old, new) for part in tree.parts))


def smaller(tree):
    """Trees with one operator, column or function less, the smallest first. Spark rejects many of them."""
    if isinstance(tree, str):
        return []
    names = dict.fromkeys(node.parts[-1] for node in _below(tree) if node.kind == "item")
    found = [*_with_one_cut(tree), *(_without_column(tree, name) for name in names)]
    texts = {str(each): each for each in found if str(each).startswith("SELECT") and each != tree}
    return [texts[text] for text in sorted(texts, key=len)]


def _below(tree):
    for part in tree.parts:
        if isinstance(part, Sql):
            yield part
            yield from _below(part)


def _with_one_cut(tree):
    if tree.kind in ("query", "expression"):
        yield from (node for node in _below(tree) if node.kind == tree.kind)
    for i, part in enumerate(tree.parts):
        before, after = tree.parts[:i], tree.parts[i + 1 :]
        if tree.kind == "list" and len(tree.parts) > 1:
            yield replace(tree, parts=before + after)
        for cut in _with_one_cut(part) if isinstance(part, Sql) else ():
            yield replace(tree, parts=(*before, cut, *after))


def _without_column(tree, name):
    if isinstance(tree, str):
        return tree
    parts = [p for p in tree.parts if isinstance(p, str) or p.kind != "item" or p.parts[-1] != name]
    return replace(tree, parts=tuple(_without_column(part, name) for part in parts))
