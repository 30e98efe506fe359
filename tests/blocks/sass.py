"""Finds instructions in sm_90 machine code that overwrite a register while a `wgmma` may still read it."""

import re

_LINE = re.compile(r"^\s*(?:(\.L_x_\d+):|/\*[0-9a-f]+\*/\s+(@\S+ )?\s*(\S+) ?(.*?)\s*;)", re.MULTILINE)


def _written(op, operands):
    found = re.match(r"(?:P[T\d], )?R(\d+)", operands)
    if not found or op.startswith(("ST", "R2UR", "WARPSYNC")) or "SETP" in op or "GMMA" in op:
        return set()
    width = 4 if re.search(r"\.128|M88\.4|MT88\.4", op) else 2 if re.search(r"\.64|WIDE|CS2R$", op) else 1
    return set(range(int(found[1]), int(found[1]) + width))


def overwritten_operands(listing):
    """Those instructions, on any path through a listing by nvdisasm."""
    lines = _LINE.findall(listing)
    labels = {label: k for k, (label, *_) in enumerate(lines) if label}
    found, seen, paths = set(), set(), [(0, (frozenset(),))]  # the groups in flight; the last is not yet committed
    while paths:
        if (path := paths.pop()) in seen or path[0] == len(lines):
            continue
        seen.add(path)
        (k, groups), (_, condition, op, operands) = path, lines[path[0]]
        if _written(op, operands) & frozenset().union(*groups):
            found.add(f"{op} {operands}")
        if "GMMA" in op:
            left = re.match(r"R\d+, R(\d+)", operands)
            own = groups[-1].union(range(int(left[1]), int(left[1]) + 4) if left else ())
            groups = (*groups[:-1], own, *[frozenset()] * ("gsb0" in operands))[-9:]
        elif op == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        if op.startswith("BRA"):
            paths.append((labels[re.search(r"\.L_x_\d+", operands)[0]], groups))
        if condition or op not in ("BRA", "EXIT") or "," in operands:
            paths.append((k + 1, groups))
    return sorted(found)
