"""Refuse edges whose two ends number different kinds of node, such as user 1 and item 1."""

import re
from pathlib import Path

import numpy as np

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.sources.files import read_head, split_words
from pathgcn.pipeline.sources.id_index import compute_keys
from pathgcn.pipeline.sources.schema import EdgePiece
from pathgcn.pipeline.sources.tabular.edge_ids import merge_sorted, search_sorted
from pathgcn.pipeline.sources.tabular.edge_layout import EdgeLayout
from pathgcn.pipeline.sources.tabular.edge_rows import read_edge_batches

_ID_WORDS = ("id", "ids", "idx", "index", "key", "code", "no", "nr", "number")
# Words for the part that a node plays in an edge. A column with one may hold any kind of node.
_ROLE_WORD = re.compile(
    r"source|src|target|dst|dest|destination|tgt|origin|orig|from|to|start|end|head|tail|left|right|in|out|first|second"
    r"|row|col|column|node|vertex|parent|child|other|next|prev|previous|friend|neighbou?r|contact|manager|boss|referrer"
    r"|supervisor|mentor|advisor|sender|receiver|recipient|buyer|seller|payer|caller|winner|loser|home|away|ref"
    r"|reference|(?!employee)\w+ee|\w{2,}ing|\w{3,}ed|[a-z]"
)
# Common kinds of node, which count without an id word. Words that `/` joins may name one kind.
_KINDS = (
    "user/customer/client/member/visitor/student/person/author/actor/patient/employee/account item/product/article/sku "
    "movie/film song/track paper/document/doc drug/compound/chemical gene/protein artist book business merchant store "
    "order course tag word term disease group venue subject post video game app genre category location company"
)
_KIND_BY_WORD = {word: kind for kind in _KINDS.split() for word in kind.split("/")}


def _find_kind(name: str) -> str | None:
    """The kind of node that a column's name states: `user` for `userId`, and None for `source` or `friend_id`."""
    if id_space := re.search(r"(?i)_ID\((.+)\)", name):  # Neo4j's `:START_ID(User)`.
        return id_space[1]
    words = split_words(name)
    has_id_word = len(words) > 1 and words[-1] in _ID_WORDS
    if has_id_word:
        words.pop()
    elif len(words) == 1 and words[0].endswith("id") and words[0] != "id":
        words, has_id_word = [words[0].removesuffix("id")], True
    if not words or any(map(_ROLE_WORD.fullmatch, words)):
        return None
    noun = words[-1].removesuffix("s") if words[-1] not in _KIND_BY_WORD else words[-1]
    return _KIND_BY_WORD.get(noun, noun if has_id_word else None)


def _find_evidence(layout: EdgeLayout, is_file: bool) -> str | None:
    """What in the file says that its sources and targets are different kinds of node."""
    if is_file and re.match(rb"%\s*bip\b", read_head(Path(layout.path))):
        return "its first line says '% bip'"
    names = layout.names[layout.source], layout.names[layout.target]
    kinds = set(map(_find_kind, names))
    if {name.casefold() for name in names} == {"uid", "iid"} or (len(kinds) == 2 and None not in kinds):
        return f"its columns are {names[0]!r} and {names[1]!r}"
    return None


def _find_shared_id(pieces: list[EdgePiece]) -> str | None:
    """An id that is both a source and a target."""
    seen_keys = [np.empty(0, np.int64), np.empty(0, np.int64)]
    for piece in pieces:
        for batch in read_edge_batches(piece) if len(piece.columns) > 1 else ():
            for side, ids in enumerate((batch.source, batch.target)):
                keys = compute_keys(ids)[0]
                if (is_shared := search_sorted(seen_keys[1 - side], keys)[1]).any():
                    return str(ids[int(is_shared.argmax())])
                seen_keys[side] = merge_sorted(seen_keys[side], keys)
    return None


def require_one_id_space(
    layouts: list[EdgeLayout], pieces: list[EdgePiece], is_bipartite: bool | None, are_files: bool = True
) -> None:
    """Raise if `pieces` have two id spaces that overlap. Disjoint ones make a correct graph as they are."""
    if is_bipartite is False:
        return
    for layout in layouts:
        if evidence := "--bipartite is given" if is_bipartite else _find_evidence(layout, are_files):
            break
    else:
        return
    if (shared_id := _find_shared_id(pieces)) is not None:
        raise PathGCNError(
            f"{layout.path} has two id spaces ({evidence}), and the id {shared_id!r} is in both, so two nodes would "
            "merge. pathgcn has no node types: give each column's ids a prefix or, if an id means the same node in "
            "both columns, pass --no-bipartite."
        )
