"""Finds writes to registers that a `wgmma` may still be reading, on any path through a binary."""

import re
import subprocess
import tempfile

import triton

_LEFT_OPERAND = re.compile(r"[HQ]GMMA\S* R\d+, R(\d+),")
_RESULT = re.compile(r"(?!WARPSYNC|BAR|NANOSLEEP|BRX)(\S+) (?:U?P\w, )?R(\d+)\b")
_WIDTHS = {r"\.128|LDSM.*\.4|HMMA": 4, r"\.64|LDSM.*\.2|\.WIDE|CS2R$": 2, "": 1}


def disassemble(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        return subprocess.check_output(command, text=True)


def overwritten_operands(sass):
    """The instructions that make such a write."""
    lines = [line.split("*/")[-1].strip(" \t;") for line in sass.splitlines()]
    labels = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    # A state has the registers of each group in flight. The last group is not committed yet.
    found, seen, states = set(), set(), [(0, (frozenset(),))]
    while states:
        place, groups = state = states.pop()
        if state in seen or place == len(lines):
            continue
        seen.add(state)
        guard, line = re.fullmatch(r"(@\S+ )?(.*)", lines[place]).groups()
        if frozenset().union(*groups) & _written(line):
            found.add(line)
        groups = _in_flight_after(line, groups)
        if line.startswith("BR"):
            states += [(labels[label], groups) for label in re.findall(r"\.L_\w+", line)]
        if guard or not line.startswith(("BRA `", "BRX", "EXIT")):
            states.append((place + 1, groups))
    return found


def _written(line):
    if not (result := _RESULT.match(line)):
        return set()
    width = next(width for pattern, width in _WIDTHS.items() if re.search(pattern, result[1]))
    if columns := re.match(r"[HQ]GMMA\.64x(\d+)", line):
        width = int(columns[1]) // 2
    return set(range(int(result[2]), int(result[2]) + width))


def _in_flight_after(line, groups):
    if operand := _LEFT_OPERAND.match(line):
        groups = (*groups[:-1], groups[-1] | set(range(int(operand[1]), int(operand[1]) + 4)))
    if line.startswith("WARPGROUP.DEPBAR"):
        return groups[-1 - int(line.split()[-1], 16) :]
    commits = "GMMA" in line and line.endswith("gsb0")
    return (*groups, frozenset()) if commits and any(groups) else groups
